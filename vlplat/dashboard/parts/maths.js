// TeX in an answer: finding it for marked's lexer, and drawing it as MathML. Temml builds nodes, and parses no HTML.

import { html, useLayoutEffect, useRef } from "../lib/ui.js";
import temml from "../vendor/temml.js";

const BLOCK = /^ {0,3}(?:\\\[((?:(?!\\\])[^]){1,4000})\\\]|\$\$([^$]{1,4000})\$\$)[ \t]*(?:\n|$)/;
// Markdown escapes a bracket as \[ too, so among words it takes a sign of TeX.
const DISPLAYED = /^(?:\\\[(?=[^\]]{0,4000}[\\^_=][^\]])([^]{1,4000}?)\\\]|\$\$([^$]{1,4000})\$\$)/;
// Pandoc's rule for single dollars, under which "$5 and $10" stays text.
const INLINE = /^(?:\\\(([^]{1,4000}?)\\\)|\$(?!\s)([^$\n`]{1,4000})(?<![\s\\])\$(?!\w))/;

export const MATHS = [
  { name: "maths", level: "block", tokenizer: (source) => token(BLOCK, source, true) },
  {
    name: "maths",
    level: "inline",
    start: (source) => source.indexOf("$"), // the lexer stops at a backslash by itself
    tokenizer: (source) => token(DISPLAYED, source, true) ?? token(INLINE, source, false),
  },
];

function token(pattern, source, isDisplayed) {
  const [raw, inBrackets, inDollars] = pattern.exec(source) ?? [];
  return raw && { type: "maths", raw, tex: inBrackets ?? inDollars, isDisplayed };
}

/** What is not TeX after all is shown as it was written. */
export function Maths({ raw, tex, isDisplayed }) {
  const element = useRef(null);
  useLayoutEffect(() => {
    // Labels and references would make ids and links in the page, and \pmb a style that its policy forbids.
    const macros = { "\\label": "\\@firstoftwo{}{#1}", "\\ref": "\\text", "\\eqref": "\\text", "\\pmb": "\\boldsymbol" };
    try {
      temml.render(tex, element.current, { displayMode: isDisplayed, throwOnError: true, maxSize: [20, 300], macros });
    } catch (error) {
      element.current.textContent = raw;
      element.current.title = error.message;
    }
  }, [tex, isDisplayed]);
  return html`<span class="maths ${isDisplayed ? "displayed" : ""}" ref=${element} />`;
}
