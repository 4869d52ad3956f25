// Markdown as marked's tokens, for a text that may still be growing.

import { Marked } from "../vendor/marked.js";
import { MATHS } from "./maths.js";

// Markdown would read 2*3*4 as an emphasised 3.
const PRODUCT = {
  name: "product",
  level: "inline",
  tokenizer(source, earlier) {
    const isProduct = /^\*[\da-z(]/i.test(source) && /[\da-z)]/i.test(earlier.at(-1)?.raw.at(-1) ?? "");
    return isProduct ? { type: "escape", raw: "*", text: "*" } : undefined;
  },
};
const marked = new Marked({ gfm: true, breaks: true, extensions: [...MATHS, PRODUCT] });
const OPEN_BLOCKS = 2; // what follows a list or a table can still turn out to be part of it

export function lex(text) {
  try {
    return marked.lexer(text);
  } catch (error) {
    if (!/RangeError|InternalError/.test(error.name)) throw error;
    return [{ type: "html", block: true, raw: text }]; // a model can repeat "> " until the lexer's stack ends
  }
}

/** Lexes only the last blocks of a text each time that it has grown. */
export class GrowingText {
  #settled = [];
  #source = "";

  lex(written) {
    const text = written.replace(/\r\n?/g, "\n"); // as the lexer does, so that its tokens add up to the text
    if (!text.startsWith(this.#source)) [this.#settled, this.#source] = [[], ""];
    const rest = text.slice(this.#source.length);
    const tokens = lex(rest);
    const starts = tokens.flatMap((token, index) => (token.type === "space" ? [] : index));
    const closed = tokens.slice(0, starts.at(-OPEN_BLOCKS) ?? 0);
    const source = closed.map((token) => token.raw).join("");
    const all = this.#settled.concat(tokens);
    if (rest.startsWith(source)) [this.#settled, this.#source] = [this.#settled.concat(closed), this.#source + source];
    return all;
  }
}
