// Asks for the next refresh, of a fragment or from its feed, only once the last has been drawn.

const ASK_AGAIN_MS = 5000; // in case a request was lost with the connection
const MAX_REST_MS = 2000;
const QUIET_MS = 30;

// Streamlit joins requests that are made together into one, for one fragment, and the others are
// lost. So a refresh keeps clear of what the user does, and of other refreshes.
let pressed = false;
let unsent = 0;

function holdRefreshes() {
  unsent++;
  // The inner timer is set after Streamlit's own, however long the event's handlers take.
  setTimeout(() => setTimeout(() => unsent--, QUIET_MS));
}

for (const kind of ["pointerup", "click", "keydown", "keyup"]) {
  addEventListener(kind, holdRefreshes, true);
}
for (const kind of ["pointerdown", "pointermove", "pointerup", "pointercancel"]) {
  addEventListener(kind, ({ buttons }) => (pressed = buttons > 0), true);
}

let shownAt = 0;
addEventListener("visibilitychange", () => (shownAt = performance.now()));

// False if the page has no element for one of the parts.
function applyUpdate({ run, parts, figures }) {
  const elementOf = (name) => document.querySelector(`[data-run="${run}"][data-part="${name}"]`);
  if (!Object.keys(parts).every(elementOf)) return false;
  for (const [name, html] of Object.entries(parts)) {
    const element = elementOf(name);
    const inUse = element.contains(document.activeElement);
    if (element.html !== html && !inUse) element.innerHTML = element.html = html;
  }
  dispatchEvent(new CustomEvent("figuresfed", { detail: figures }));
  return true;
}

class Refresher {
  start(component) {
    this.stop();
    this.component = component;
    this.fetching = new AbortController();
    this.restAfterDrawing();
  }

  stop() {
    clearTimeout(this.timer);
    cancelAnimationFrame(this.frame);
    this.fetching?.abort();
  }

  // A hidden tab gets no frames, and so costs nothing.
  afterNextFrame(action) {
    this.frame = requestAnimationFrame(() => (this.timer = setTimeout(action)));
  }

  // A refresh that was held up is caught up by the next, but there is always a pause between two.
  restAfterDrawing() {
    const { period_ms, feed_url } = this.component.data;
    this.afterNextFrame(() => {
      const now = performance.now();
      const took = now - Math.max(this.askedAt ?? now, shownAt);
      const minRest = Math.min(took / (feed_url ? 4 : 2), MAX_REST_MS);
      const onTime = (this.due ?? now) + period_ms;
      this.due = Math.min(Math.max(onTime, now - period_ms), now + period_ms);
      this.askedAt = null;
      const ask = () => (feed_url ? this.askFeed() : this.askScript());
      this.timer = setTimeout(ask, Math.max(this.due - now, minRest));
    });
  }

  async askFeed() {
    const { signal } = this.fetching;
    this.askedAt = performance.now();
    // Whatever keeps the feed from answering, the script will show it.
    const deadline = AbortSignal.any([signal, AbortSignal.timeout(ASK_AGAIN_MS)]);
    const update = await fetch(this.component.data.feed_url, { signal: deadline })
      .then((response) => response.json())
      .catch(() => null);
    if (signal.aborted) return;
    if (update && applyUpdate(update)) this.restAfterDrawing();
    else this.askScript();
  }

  askScript() {
    if (pressed || unsent) {
      this.timer = setTimeout(() => this.askScript(), QUIET_MS);
      return;
    }
    holdRefreshes();
    this.askedAt = performance.now();
    this.component.setTriggerValue("due", this.askedAt);
    this.timer = setTimeout(() => this.afterNextFrame(() => this.askScript()), ASK_AGAIN_MS);
  }
}

export default function (component) {
  const element = component.parentElement.querySelector(".refresh");
  const refresher = (element.refresher ??= new Refresher());
  refresher.start(component);
  return () => refresher.stop();
}
