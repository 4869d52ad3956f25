// Markdown as elements. Only the lexer is marked's: no HTML is ever written or parsed, so none can run.

import { t } from "../lib/i18n.js";
import { h, html, useMemo } from "../lib/ui.js";
import { Lexer } from "../vendor/marked.js";
import { CopyButton } from "./controls.js";
import { Icon } from "./icons.js";

const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0" };
const WRAPPERS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del" };
const DEEPEST = 40;

export function Markdown({ text }) {
  return useMemo(() => html`<div class="markdown">${convert(text)}</div>`, [text]);
}

export const CodeBlock = ({ language, text }) => html`
  <div class="code-block">
    <header><span>${language}</span><${CopyButton} text=${text} /></header>
    <pre tabindex="0"><code>${text}</code></pre>
  </div>
`;

function convert(text) {
  try {
    return nodes(Lexer.lex(text, { gfm: true, breaks: true }), 0);
  } catch (error) {
    if (!/RangeError|InternalError/.test(error.name)) throw error;
    return html`<p class="verbatim">${text}</p>`; // a model can repeat "> " until the lexer's stack ends
  }
}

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
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "list": {
      const items = token.items.map((item) => html`<li>${inner(item)}</li>`);
      return token.ordered ? html`<ol start=${token.start}>${items}</ol>` : html`<ul>${items}</ul>`;
    }
    case "table": {
      const row = (tag, cells) => h("tr", null, cells.map((cell) => h(tag, { class: cell.align }, inner(cell))));
      return html`
        <div class="scrolls" tabindex="0">
          <table>
            <thead>${row("th", token.header)}</thead>
            <tbody>${token.rows.map((cells) => row("td", cells))}</tbody>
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
