// Redrawing for a stream, which can send hundreds of pieces a second.

const REST_PER_DRAW = 3;

/** Gives a function that asks for `draw`. It runs at most once a frame, and less often where it is slow. */
export function paced(draw) {
  let [isBusy, isWanted] = [false, false];
  async function keepDrawing() {
    isBusy = true;
    while (isWanted) {
      await new Promise(requestAnimationFrame);
      isWanted = false;
      const started = performance.now();
      draw();
      await pause(0); // which ends after the frame's layout and paint
      await pause(REST_PER_DRAW * (performance.now() - started));
    }
    isBusy = false;
  }
  return () => {
    isWanted = true;
    if (!isBusy) keepDrawing();
  };
}

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
