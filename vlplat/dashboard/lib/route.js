// Where the page is: #/models, #/models/NAME, #/playground, #/usage or #/cluster.

import { Store } from "./store.js";

const PAGES = ["models", "playground", "usage", "cluster"];

export const route = new Store(read());

export const modelLink = (name) => `#/models/${encodeURIComponent(name)}`;

function read() {
  const [, page, name] = location.hash.split("/");
  // Unlike decodeURIComponent, this takes a stray % as it is.
  const model = name ? new URLSearchParams(`name=${name.replace(/[+&]/g, encodeURIComponent)}`).get("name") : null;
  return { page: PAGES.includes(page) ? page : null, model };
}

addEventListener("hashchange", () => route.set(read()));
