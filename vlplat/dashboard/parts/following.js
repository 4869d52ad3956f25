// Keeping the end of a growing text in view, unless the reader has scrolled away from it.

import { useLayoutEffect, useRef } from "../lib/ui.js";

/** Gives the props of the element that scrolls. A change in `restart` goes back to the end. */
export function useFollowing(restart) {
  const [ref, isFollowing, top] = [useRef(null), useRef(true), useRef(0)];
  function follow() {
    if (!isFollowing.current || !ref.current) return;
    ref.current.scrollTop = ref.current.scrollHeight;
    top.current = ref.current.scrollTop;
  }
  function onScroll() {
    const { scrollTop, scrollHeight, clientHeight } = ref.current;
    if (scrollHeight - scrollTop - clientHeight < 8) isFollowing.current = true;
    else if (scrollTop < top.current) isFollowing.current = false;
    top.current = scrollTop;
  }
  useLayoutEffect(() => {
    isFollowing.current = true;
  }, [restart]);
  useLayoutEffect(follow);
  return { ref, onScroll, onLoadCapture: follow }; // a picture that loads moves the end too
}
