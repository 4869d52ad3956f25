// State that outlives a page, and state that outlives a reload.

import { useLayoutEffect, useState } from "./ui.js";

export class Store {
  #listeners = new Set();

  constructor(state) {
    this.state = state;
  }

  set(changes) {
    this.state = { ...this.state, ...changes };
    for (const listener of this.#listeners) listener(this.state);
  }

  subscribe(listener) {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }
}

export function useStore(store) {
  const [, update] = useState(store.state);
  useLayoutEffect(() => {
    update(store.state);
    return store.subscribe(update);
  }, [store]);
  return store.state;
}

/** `area` is "localStorage" or "sessionStorage". A browser may forbid either, and the page works without. */
export function recall(area, name) {
  try {
    return JSON.parse(window[area].getItem(`vlplat.${name}`));
  } catch (error) {
    console.warn(`Cannot read ${name} from ${area}.`, error);
    return null;
  }
}

export function remember(area, name, value) {
  try {
    if (value === null) window[area].removeItem(`vlplat.${name}`);
    else window[area].setItem(`vlplat.${name}`, JSON.stringify(value));
  } catch (error) {
    console.warn(`Cannot keep ${name} in ${area}.`, error);
  }
}

/** Calls `listener` when another tab changes that name in localStorage. */
export function onStored(name, listener) {
  addEventListener("storage", ({ key }) => key === `vlplat.${name}` && listener());
}

/** Drops the key and what was kept under it: in this tab now, and in each of the others when it next loads. */
export function forgetUser() {
  for (const name of ["key", "launches", "updates"]) remember("localStorage", name, null);
  remember("localStorage", "signedOut", Date.now());
  forgetTab();
}

function forgetTab() {
  for (const name of ["key", "secrets", "draft"]) remember("sessionStorage", name, null);
  remember("sessionStorage", "signedOut", recall("localStorage", "signedOut"));
}

// Before anything is recalled. A tab that the browser had unloaded got no event.
if (recall("localStorage", "signedOut") !== recall("sessionStorage", "signedOut")) forgetTab();
