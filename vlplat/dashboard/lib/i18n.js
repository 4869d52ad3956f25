// The English text is the key. Give it as a literal: a test holds the translations to those.

import { preferences } from "./preferences.js";
import zh from "./zh.js";

export function t(english, values = {}) {
  const text = preferences.state.language === "zh" ? zh[english] : english;
  return text.replace(/\{(\w+)\}/g, (_, name) => {
    const value = values[name];
    return typeof value === "number" ? value.toLocaleString("en") : value;
  });
}
