// Markdown as elements. Only the lexer is marked's: no HTML is ever written or parsed, so none can run.

import { t } from "../lib/i18n.js";
import { h, html, useMemo } from "../lib/ui.js";
import { GrowingText, lex } from "./blocks.js";
import { CopyButton } from "./controls.js";
import { Icon } from "./icons.js";
import { Maths } from "./maths.js";

const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0" };
const WRAPPERS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del" };
const DEEPEST = 40;

export function Markdown({ text, isGrowing }) {
  const growing = useMemo(() => new GrowingText(), []);
  return useMemo(() => {
    const tokens = isGrowing ? growing.lex(text) : lex(text);
    // A definition can make a link of a block whose own text has not changed.
    const hasDefinitions = !isGrowing && tokens.some((token) => token.type === "def");
    const blocks = tokens.filter((token) => token.type !== "space").map((token) => kept(token.raw, () => node(token, 1)));
    return html`<div class="markdown" key=${hasDefinitions}>${blocks}</div>`;
  }, [text, isGrowing]);
}

/** Draws again only when its `source` has changed. */
const Kept = ({ source, draw }) => useMemo(draw, [source]);

const kept = (source, draw) => h(Kept, { source, draw });

export const CodeBlock = ({ language, text }) => html`
  <div class="code-block">
    <header><span>${language}</span><${CopyButton} text=${text} /></header>
    <pre tabindex="0"><code>${text}</code></pre>
  </div>
`;

const nodes = (tokens, depth) => tokens.map((token) => (depth > DEEPEST ? token.raw : node(token, depth + 1)));

function node(token, depth) {
  const inner = (owner = token) => nodes(owner.tokens, depth);
  if (token.type in WRAPPERS) return h(WRAPPERS[token.type], null, inner());
  switch (token.type) {
    case "space":
    case "def":
      return null;
    case "text":
      return token.tokens ? inner() : token.text.replace(/&(amp|lt|gt|quot|apos|nbsp);/g, (_, name) => ENTITIES[name]);
    case "escape":
      return token.text;
    case "br":
    case "hr":
      return h(token.type, null);
    case "heading": // below the page's own
      return h(`h${Math.min(token.depth + 2, 6)}`, null, inner());
    case "codespan":
      return html`<code>${token.text}</code>`;
    case "code":
      return html`<${CodeBlock} language=${token.lang} text=${token.text} />`;
    case "maths":
      return html`<${Maths} ...${token} />`;
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "list": {
      const items = token.items.map((item) => kept(`${item.loose} ${item.raw}`, () => html`<li>${inner(item)}</li>`));
      return token.ordered ? html`<ol start=${token.start}>${items}</ol>` : html`<ul>${items}</ul>`;
    }
    case "table": {
      const row = (tag, cells) => h("tr", null, cells.map((cell) => h(tag, { class: cell.align }, inner(cell))));
      const keptRow = (cells) => kept(cells.map((cell) => cell.text).join("\n"), () => row("td", cells));
      return html`
        <div class="scrolls" tabindex="0">
          <table>
            <thead>${row("th", token.header)}</thead>
            <tbody>${token.rows.map(keptRow)}</tbody>
          </table>
        </div>
      `;
    }
    case "link":
      return link(token, inner());
    case "image": // fetching it could tell another site what the conversation holds
      return link(token, html`<${Icon} name="image" />${token.text || t("image")}`);
    default:
      if (/^<br\s*\/?>$/i.test(token.raw)) return h("br", null); // how a table's cell breaks a line
      return token.block ? html`<p class="verbatim">${token.raw.trimEnd()}</p>` : token.raw;
  }
}

function link({ href, raw }, content) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return raw;
  return html`<a href=${href} title=${href} target="_blank" rel="noopener noreferrer">${content}</a>`;
}
