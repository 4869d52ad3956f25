// The server's messages in the user's language, written from the codes and values that come with them.

import zh from "./phrases-zh.js";
import { preferences } from "./preferences.js";

const PUNCTUATION = { ".": "。", ",": "，", ";": "；" };
const WIDE = /[\p{Script=Han}，。：；（）]/u;

/** Each field that has phrases follows the language from now on, so a message on screen changes with it. */
export function translateTexts(reply) {
  if (reply === null || typeof reply !== "object") return reply;
  const { phrases, ...fields } = reply;
  Object.values(fields).forEach(translateTexts);
  for (const [name, own] of Object.entries(phrases ?? {})) {
    const english = reply[name];
    const chinese = Array.isArray(english) ? own.map(inChinese) : inChinese(own);
    const get = () => (preferences.state.language === "zh" ? chinese : english);
    Object.defineProperty(reply, name, { get, enumerable: true });
  }
  return reply;
}

/** What has no code, or a code from a later server, stays as it came. */
function inChinese(phrases) {
  const write = ({ code, values, text, end }) =>
    Object.hasOwn(zh, code)
      ? fill(zh[code], values) + end.replace(/^([.,;]) */, (_, mark) => PUNCTUATION[mark])
      : text + end;
  return phrases.map(write).join("");
}

/** A template has spaces round a value for the sake of Latin letters. Between Chinese ones, they go. */
function fill(template, values) {
  return template.replace(/( ?)\{(\w+)\}( ?)/g, (whole, before, name, after, at) => {
    const value = Array.isArray(values[name]) ? inChinese(values[name]) : (values[name] ?? "");
    const gap = (space, ...sides) => (sides.every((side) => WIDE.test(side)) ? "" : space);
    return gap(before, template[at - 1], value[0]) + value + gap(after, value.at(-1), template[at + whole.length]);
  });
}
