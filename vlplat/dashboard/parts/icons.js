// Line icons on a grid of 24.

import { html } from "../lib/ui.js";

const RING = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0";
const PATHS = {
  alert: `${RING}M12 7.5v5.5M12 16.4v.1`,
  back: "M19 12H5M11 6l-6 6 6 6",
  boxes: "M4 9V4h5M15 4h5v5M20 15v5h-5M9 20H4v-5M9.5 9.5h5v5h-5z",
  check: "M5 12.5l4.5 4.5L19 7.5",
  clip: "M16.5 8v8a4.5 4.5 0 0 1-9 0V6.5a3 3 0 0 1 6 0V16a1.5 1.5 0 0 1-3 0V8",
  close: "M6 6l12 12M18 6L6 18",
  cluster: "M4 4h16v6.5H4zM4 13.5h16V20H4zM7.5 7.2v.1M7.5 16.7v.1",
  code: "M8 7l-5 5 5 5M16 7l5 5-5 5M13.5 5l-3 14",
  columns: "M4 5h16v14H4zM12 5v14",
  copy: "M9 9h11v11H9zM15 5.5V4H4v11h1.5",
  dark: "M20 14.5A8.5 8.5 0 0 1 9.5 4 8.5 8.5 0 1 0 20 14.5z",
  eye: "M2.5 12c4.5-8.5 14.5-8.5 19 0c-4.5 8.5-14.5 8.5-19 0zM9 12a3 3 0 1 0 6 0a3 3 0 1 0-6 0",
  file: "M6 3h8l5 5v13H6zM14 3v5h5M9.5 13h6M9.5 17h6",
  forward: "M5 12h14M13 6l6 6-6 6",
  globe: `${RING}M3 12h18M12 3c-5 5-5 13 0 18M12 3c5 5 5 13 0 18`,
  image: "M4 5h16v14H4zM4 16l5-5 4 4 2.5-2.5L20 17M15.5 9v.1",
  info: `${RING}M12 11v5.5M12 7.6v.1`,
  key: "M4 15.5a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0M11.7 12.3L20 4M16.5 7.5l3 3",
  leave: "M10 4H5v16h5M10 12h10M16 8l4 4-4 4",
  light:
    "M8 12a4 4 0 1 0 8 0a4 4 0 1 0-8 0M12 3v1.5M12 19.5V21M3 12h1.5M19.5 12H21" +
    "M5.6 5.6l1.1 1.1M17.3 17.3l1.1 1.1M5.6 18.4l1.1-1.1M17.3 6.7l1.1-1.1",
  minus: "M6 12h12",
  models: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  percent: "M18 6L6 18M5 7.5a2.5 2.5 0 1 0 5 0a2.5 2.5 0 1 0-5 0M14 16.5a2.5 2.5 0 1 0 5 0a2.5 2.5 0 1 0-5 0",
  playground: "M4 5h16v11h-9l-4.5 4v-4H4z",
  plus: "M12 5v14M5 12h14",
  redo: "M19.5 13a7.5 7.5 0 1 1-1.7-5.8L20 9.5M20 4.5v5h-5",
  reset: "M4.5 13a7.5 7.5 0 1 0 1.7-5.8L4 9.5M4 4.5v5h5",
  search: "M4 10.5a6.5 6.5 0 1 0 13 0a6.5 6.5 0 1 0-13 0M15.3 15.3L20 20",
  send: "M12 19V5M6 11l6-6 6 6",
  sliders: "M4 7h9M17 7h3M15 4.5v5M4 17h3M11 17h9M9 14.5v5",
  stop: "M7 7h10v10H7z",
  system: "M3.5 5h17v11h-17zM9 20h6M12 16v4",
  usage: "M4 20h16M7 16v-4M12 16V5M17 16V9",
  video: "M3 6.5h12.5v11H3zM15.5 10.5L21 7.5v9l-5.5-3",
};

export const Icon = ({ name }) =>
  html`<svg class="icon" viewBox="0 0 24 24" aria-hidden="true"><path d=${PATHS[name]} /></svg>`;
