// Holds Perfetto in a frame, hands it a trace, and zooms it to the chosen step.

const POLL_MS = 100;
const VIEW_FRACTION = 0.9;

class Timeline {
  constructor(element, data) {
    this.trace = data.trace;
    this.element = element;
    this.frame = Object.assign(document.createElement("iframe"), { src: data.frame });
    this.frame.title = "Perfetto timeline";
    this.frame.style.cssText = `width: 100%; height: ${data.height}px;
      border: 1px solid var(--st-border-color); border-radius: var(--st-base-radius)`;
    element.replaceChildren(this.frame);
    this.loaded = this.load(data);
    this.loaded.catch((error) => element.replaceChildren(`The timeline failed: ${error.message}`));
  }

  async load({ trace, title }) {
    const response = await fetch(trace);
    if (!response.ok) throw new Error(await response.text());
    const [buffer] = await Promise.all([response.arrayBuffer(), this.listening()]);
    this.send({ perfetto: { buffer, title, keepApiOpen: true } }, [buffer]);
    // Perfetto forgets a zoom that it is sent more than a few seconds before it has loaded.
    await this.until(({ app }) => app.trace && !app.isLoadingTrace);
  }

  async listening() {
    let answered = false;
    const hear = ({ source, data }) => {
      answered ||= source === this.frame.contentWindow && data === "PONG";
    };
    window.addEventListener("message", hear);
    await this.until(() => {
      if (!answered) this.send("PING");
      return answered;
    });
    window.removeEventListener("message", hear);
  }

  async until(condition) {
    while (this.frame.isConnected && !condition(this.frame.contentWindow)) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }

  send(message, transfer) {
    this.frame.contentWindow?.postMessage(message, location.origin, transfer);
  }

  // Only when the step changes: any other rerun leaves the user's own zoom alone.
  async zoom([timeStart, timeEnd]) {
    if (this.timeStart === timeStart && this.timeEnd === timeEnd) return;
    Object.assign(this, { timeStart, timeEnd });
    await this.loaded;
    this.send({ perfetto: { timeStart, timeEnd, viewPercentage: VIEW_FRACTION } });
  }
}

export default function ({ parentElement, data }) {
  const element = parentElement.querySelector(".timeline");
  if (element.timeline?.trace !== data.trace) element.timeline = new Timeline(element, data);
  element.timeline.zoom(data.seconds);
}
