// Preact, and the template tag that stands in for JSX.

import htm from "../vendor/htm.js";
import { h } from "../vendor/preact.js";

export { h, render } from "../vendor/preact.js";
export {
  useEffect,
  useErrorBoundary,
  useId,
  useLayoutEffect,
  useMemo,
  useRef,
  useState,
} from "../vendor/preact-hooks.js";

export const html = htm.bind(h);
