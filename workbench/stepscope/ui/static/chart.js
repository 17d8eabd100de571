// Redraws one Plotly chart in place. st.plotly_chart remounts whenever its data changes,
// which blanks the chart and loses the zoom.

const CONFIG = {
  displaylogo: false,
  showSendToCloud: false,
  modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]],
  doubleClick: "autosize",
  showTips: false,
};

function loadPlotly() {
  window.plotlyLoaded ??= new Promise((resolve, reject) => {
    const script = document.createElement("script");
    Object.assign(script, { src: "/assets/plotly/plotly.min.js", onload: resolve, onerror: reject });
    document.head.append(script);
  });
  return window.plotlyLoaded;
}

function themeOf(element) {
  const style = getComputedStyle(element);
  const value = (name) => style.getPropertyValue(`--st-${name}`).trim();
  return {
    color: value("text-color"),
    family: value("font"),
    muted: value("gray-color"),
    background: value("background-color"),
    border: value("border-color"),
  };
}

function themed(layout, { color, family, muted, background, border }) {
  return {
    uirevision: "keep",
    ...layout,
    font: { ...layout.font, color, family },
    modebar: { bgcolor: "transparent", color: muted, activecolor: color },
    hoverlabel: { bgcolor: background, bordercolor: border, font: { color }, ...layout.hoverlabel },
  };
}

function spelledOut(trace) {
  const { phrases, picks } = trace.text ?? {};
  return picks ? { ...trace, text: picks.map((row) => row.map((pick) => phrases[pick])) } : trace;
}

class Chart {
  constructor(element) {
    this.element = element;
    this.zoom = null;
    this.listeners = new AbortController();
    const options = { signal: this.listeners.signal, capture: true };
    element.addEventListener("pointerdown", () => (this.held = true), options);
    window.addEventListener("pointerup", () => this.release(), options);
    window.addEventListener("pointercancel", () => this.release(), options);
    this.resizing = new ResizeObserver(() => {
      if (this.drawn && element.offsetWidth) Plotly.Plots.resize(element);
    });
    this.resizing.observe(element);
  }

  update(component) {
    this.component = component;
    this.element.style.height = `${component.data.height}px`;
    loadPlotly().then(() => this.schedule());
  }

  // A redraw under the pointer would abort the drag or click that Plotly is about to report.
  release() {
    if (!this.held) return;
    setTimeout(() => {
      this.held = false;
      this.update(this.component);
    });
  }

  // One draw a frame, of the newest figure: a slow browser skips figures and never falls behind,
  // and a hidden tab draws none.
  schedule() {
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => this.draw());
  }

  draw() {
    if (this.held || this.listeners.signal.aborted) return;
    const { figure } = this.component.data;
    const theme = themeOf(this.element);
    if (this.drawn === theme.color + figure) return;
    const { data, layout } = JSON.parse(figure);
    Plotly.react(this.element, data.map(spelledOut), themed(layout, theme), CONFIG);
    if (!this.drawn) {
      this.element.on("plotly_click", ({ points }) => this.reportClick(points[0]));
      this.element.on("plotly_relayout", () => this.reportZoom());
    }
    this.drawn = theme.color + figure;
  }

  reportClick({ x, y, curveNumber, customdata }) {
    if (!this.component.data.clicks) return;
    this.component.setTriggerValue("click", { x, y, trace: curveNumber, data: customdata ?? null });
  }

  reportZoom() {
    const { autorange, range } = this.element.layout.xaxis;
    const zoom = autorange ? null : [...range];
    if (!this.component.data.zooms || String(zoom) === String(this.zoom)) return;
    this.zoom = zoom;
    this.component.setStateValue("zoom", zoom);
  }

  remove() {
    this.listeners.abort();
    this.resizing.disconnect();
    if (this.drawn) Plotly.purge(this.element);
  }
}

export default function (component) {
  const element = component.parentElement.querySelector(".live-chart");
  element.chart ??= new Chart(element);
  element.chart.update(component);
  return () => {
    element.chart.remove();
    delete element.chart;
  };
}
