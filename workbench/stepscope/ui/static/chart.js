// Redraws one Plotly chart in place. st.plotly_chart remounts whenever its data changes,
// which blanks the chart and loses the zoom.

const CONFIG = {
  displaylogo: false,
  showSendToCloud: false,
  modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]],
  doubleClick: "autosize",
  doubleClickDelay: 300,
  showTips: false,
};

function loadPlotly(src) {
  window.plotlyLoaded ??= new Promise((onload, onerror) => {
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror }));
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

// Expands a heatmap's text from `{ values, codes }`, which sends each distinct string once.
function withText(trace) {
  const { values, codes } = trace.text ?? {};
  return codes ? { ...trace, text: codes.map((row) => row.map((code) => values[code])) } : trace;
}

// Plotly counts its axes and legends "", "2", "3".
function suffixesOf({ meta }) {
  return Array.from({ length: meta?.rows ?? 0 }, (_, i) => (i ? i + 1 : ""));
}

// In a figure of rows, moves each row down by as much as the legends above it have wrapped.
function withRoomForLegends(layout, legends) {
  if (!legends.length) return layout;
  const extra = (count) => legends.slice(0, count).reduce((sum, each) => sum + each.extra, 0);
  const before = layout.height - layout.margin.t - layout.margin.b;
  const after = before + extra(legends.length - 1);
  suffixesOf(layout).forEach((suffix, i) => {
    const [axis, legend] = [layout[`yaxis${suffix}`], layout[`legend${suffix}`]];
    axis.domain = axis.domain.map((y) => Math.min((y * before + extra(i)) / after, 1));
    legend.y = axis.domain[1];
    if (legends[i]?.titleOnTop) legend.title.side = "top";
  });
  layout.margin.t += legends.at(-1).extra;
  layout.height += extra(legends.length);
  return layout;
}

class Chart {
  constructor(element) {
    this.element = element;
    this.zoom = null;
    this.legends = [];
    this.listeners = new AbortController();
    const options = { signal: this.listeners.signal, capture: true };
    element.addEventListener("pointerdown", (event) => this.press(event), options);
    window.addEventListener("pointerup", () => this.release(), options);
    window.addEventListener("pointercancel", () => this.release(), options);
    window.addEventListener("stepmarked", () => this.markStep(), options);
    window.addEventListener("figuresfed", ({ detail }) => this.takeFrom(detail), options);
    this.scrolling = new IntersectionObserver((changes) => {
      this.inView = changes.at(-1).isIntersecting;
      if (this.inView && this.component.data.lazy) this.schedule();
    });
    this.scrolling.observe(element);
    // Not Plotly's own resize, which draws a moment later, whatever the pointer does by then.
    this.resizing = new ResizeObserver(() => this.schedule());
    this.resizing.observe(element);
  }

  update(component) {
    // A change of theme comes with the old figure, which a feed may have replaced since.
    const { figure, height } = component.data;
    if (figure !== this.component?.data.figure || !component.data.fed_as) this.figure = figure;
    this.component = component;
    if (!this.drawn) this.element.style.height = `${height}px`;
    this.schedule();
  }

  takeFrom(figures) {
    this.figure = figures[this.component.data.fed_as] ?? this.figure;
    this.schedule();
  }

  press({ timeStamp }) {
    this.held = true;
    this.pressedTwice = timeStamp - this.pressedAt < CONFIG.doubleClickDelay;
    this.pressedAt = timeStamp;
    clearTimeout(this.click);
  }

  // A redraw under the pointer would abort the drag or click that Plotly is about to report.
  release() {
    if (!this.held) return;
    setTimeout(() => {
      this.held = false;
      this.schedule();
    });
  }

  // One draw a frame, of the newest figure: a slow browser skips figures and never falls behind,
  // and a hidden tab draws none.
  async schedule() {
    await loadPlotly(this.component.data.plotly_url);
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => this.draw());
  }

  draw() {
    const [figure, lazy] = [this.figure, this.component.data.lazy];
    if (this.held || this.listeners.signal.aborted || (lazy && !this.inView)) return;
    const [width, theme] = [this.element.offsetWidth, themeOf(this.element)];
    if (width !== this.width) [this.width, this.legends] = [width, []];
    const wanted = width + theme.color + JSON.stringify(this.legends) + figure;
    if (!width || this.drawn === wanted) return;
    const parsed = JSON.parse(figure);
    const layout = withRoomForLegends({ ...parsed.layout, width }, this.legends);
    this.element.style.height = `${layout.height}px`;
    Plotly.react(this.element, parsed.data.map(withText), themed(layout, theme), CONFIG);
    if (!this.drawn) {
      this.element.on("plotly_click", ({ points }) => this.reportClick(points));
      this.element.on("plotly_relayout", () => this.reportZoom());
      this.element.on("plotly_afterplot", () => this.markStep());
    }
    this.drawn = wanted;
    this.markStep();
    this.measureLegends(layout);
  }

  // Plotly wraps a legend as if it had no title beside it, so a wide one gets its title above.
  measureLegends(layout) {
    const legends = suffixesOf(layout).map((suffix, i) => {
      const { _width = 0, _height = 0 } = this.element._fullLayout[`legend${suffix}`] ?? {};
      return {
        extra: Math.max(_height - layout.meta.legend_height, 0),
        titleOnTop: this.legends[i]?.titleOnTop || layout.margin.l + _width > layout.width,
      };
    });
    const needsRoom = legends.some(({ extra, titleOnTop }) => extra || titleOnTop);
    this.legends = needsRoom ? legends : [];
    this.schedule();
  }

  // Not one of Plotly's shapes: to move those, it draws every trace again.
  markStep() {
    if (!this.drawn || !this.component.data.marks_step) return;
    for (const mark of this.element.querySelectorAll(".step-mark")) mark.remove();
    const { xaxis, meta, _plots } = this.element._fullLayout;
    const x = xaxis.l2p(window.markedStep?.[meta?.x ?? "step"] ?? NaN);
    if (!(x >= 0 && x <= xaxis._length)) return;
    // A piece in each row, so that it does not cross the legends.
    for (const { yaxis } of Object.values(_plots)) {
      const mark = this.element.appendChild(document.createElement("div"));
      mark.className = "step-mark";
      mark.style.left = `${xaxis._offset + x}px`;
      mark.style.top = `${yaxis._offset}px`;
      mark.style.height = `${yaxis._length}px`;
    }
  }

  // It waits, since the first half of a double click, which undoes a zoom, is a click too.
  reportClick(points) {
    if (!this.component.data.clicks || this.pressedTwice) return;
    const point = points.findLast((each) => "customdata" in each) ?? points[0];
    const { x, y, curveNumber, customdata } = point;
    const click = { x, y, trace: curveNumber, data: customdata ?? null };
    const report = () => this.component.setTriggerValue("click", click);
    this.click = setTimeout(report, CONFIG.doubleClickDelay);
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
    clearTimeout(this.click);
    this.resizing.disconnect();
    this.scrolling.disconnect();
    if (this.drawn) Plotly.purge(this.element);
  }
}

export default function (component) {
  const element = component.parentElement.querySelector(".live-chart");
  if (!element) return void loadPlotly(component.data.plotly_url); // preload_plotly
  element.chart ??= new Chart(element);
  element.chart.update(component);
  return () => {
    element.chart.remove();
    delete element.chart;
  };
}
