// Keeping the keyboard's place when a page opens, or the control that had the focus goes.

const REGIONS = "dialog, form, article, section, aside, main";
const SCROLLING_KEYS = ["PageDown", "PageUp", "ArrowDown", "ArrowUp", "Home", "End", " "];

let path = []; // the last element to have the focus, then the regions around it

/** The keys scroll only what has the focus, and the window itself never scrolls. */
export function focusPage() {
  focus(document.querySelector(".transcript") ?? document.querySelector("main"));
}

export function keepFocus(root) {
  root.addEventListener("focusin", (event) => {
    path = [event.target, ...event.composedPath().filter((node) => node.matches?.(REGIONS))];
  });
  new MutationObserver(recover).observe(root, { subtree: true, childList: true, attributeFilter: ["disabled"] });
  addEventListener("keydown", ({ key, target }) => {
    if (target === document.body && SCROLLING_KEYS.includes(key)) focusPage();
  });
}

function recover() {
  const [last, ...regions] = path;
  if (!last || (last.isConnected && !last.disabled)) return;
  if (![document.body, last].includes(document.activeElement)) return;
  focus(regions.find((region) => region.isConnected) ?? document.querySelector("main"));
}

function focus(element) {
  if (element && !element.hasAttribute("tabindex")) element.tabIndex = -1;
  element?.focus({ preventScroll: true });
}
