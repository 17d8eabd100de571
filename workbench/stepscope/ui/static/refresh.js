// Asks for the next refresh only once the last has been drawn.

const ASK_AGAIN_MS = 5000; // in case a request was lost with the connection
const LONGEST_REST_MS = 2000;

export default function ({ data, parentElement, setTriggerValue }) {
  const state = (parentElement.querySelector(".refresh").state ??= {});

  function stop() {
    clearTimeout(state.timer);
    cancelAnimationFrame(state.frame);
  }

  // A hidden tab gets no frames, and so costs nothing.
  function afterNextFrame(action) {
    state.frame = requestAnimationFrame(() => (state.timer = setTimeout(action)));
  }

  function ask() {
    state.askedAt = performance.now();
    setTriggerValue("due", state.askedAt);
    state.timer = setTimeout(() => afterNextFrame(ask), ASK_AGAIN_MS);
  }

  stop();
  afterNextFrame(() => {
    const took = state.askedAt ? performance.now() - state.askedAt : 0;
    const rest = Math.max(data.period_ms - took, Math.min(took / 2, LONGEST_REST_MS));
    state.timer = setTimeout(ask, rest);
  });
  return stop;
}
