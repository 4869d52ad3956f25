// The language and the theme.

import { recall, remember, Store } from "./store.js";

export const preferences = new Store({
  language: navigator.language.toLowerCase().startsWith("zh") ? "zh" : "en",
  theme: "system",
  ...recall("localStorage", "preferences"),
});

export function prefer(changes) {
  preferences.set(changes);
  remember("localStorage", "preferences", { ...recall("localStorage", "preferences"), ...changes });
  apply();
}

function apply() {
  const { language, theme } = preferences.state;
  document.documentElement.lang = language === "zh" ? "zh-CN" : "en";
  document.documentElement.dataset.theme = theme;
}

apply();
