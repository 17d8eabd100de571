// Asks for the next refresh only once the last has been drawn.

const ASK_AGAIN_MS = 5000; // in case a request was lost with the connection
const LONGEST_REST_MS = 2000;
const BERTH_MS = 30;

// Streamlit joins requests that are made together into one, for one fragment, and the others are
// lost. So a refresh keeps clear of what the user does, and of other refreshes.
let pressed = false;
let unsent = 0;

function keepClear() {
  unsent++;
  // The inner timer is set after Streamlit's own, however long the event's handlers take.
  setTimeout(() => setTimeout(() => unsent--, BERTH_MS));
}

for (const kind of ["pointerup", "click", "keydown", "keyup"]) {
  addEventListener(kind, keepClear, true);
}
for (const kind of ["pointerdown", "pointermove", "pointerup", "pointercancel"]) {
  addEventListener(kind, ({ buttons }) => (pressed = buttons > 0), true);
}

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
    if (pressed || unsent) {
      state.timer = setTimeout(ask, BERTH_MS);
      return;
    }
    keepClear();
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
