// Two linked Bokeh plots, which pan, zoom and take drawn outlines. The server paints what they show. Lengths are µm.
import { byId, element } from "./dom.js";
import { ask, latestOnly } from "./server.js";

const OVERVIEW_PX = 900;
const MOST_PX = 4096;
// The closest view enlarges the scan this many times, and the widest leaves this much room around the slide.
const MOST_ENLARGEMENT = 4;
const MOST_ROOM = 1.5;
const REST_MS = 40;

export class Panes {
  // `lookOf(index)` gives what a pane is to show, or null for a hidden one.
  constructor(about, lookOf, handlers) {
    Object.assign(this, { about, lookOf, handlers, pending: 0 });
    this.across = new Bokeh.Range1d({ start: 0, end: 1 });
    this.down = new Bokeh.Range1d({ start: 1, end: 0 });
    this.panes = [0, 1].map((index) => this.#pane(index));
    this.paintDetail = latestOnly(() => this.#paint("detail", this.view()));
    this.paintOverview = latestOnly(() => this.#paint("overview", this.#wholeView()));
  }

  async start(place) {
    this.place = place ?? this.#wholePlace();
    this.fit();
    const first = this.paint();
    const plots = this.panes.map(({ plot }) => plot);
    const elements = [byId("pane-0"), byId("pane-1")];
    const views = await Bokeh.embed.add_document_standalone(new Bokeh.Document({ roots: plots }), document.body, elements);
    this.views = plots.map((plot) => views.get_one(plot));
    for (const range of [this.across, this.down]) range.change.connect(() => this.#moved());
    new ResizeObserver(() => this.fit()).observe(byId("pane-0"));
    await first;
  }

  // Show a place, which is a middle and the size of a screen pixel, at the panes' present size.
  fit(place = this.place) {
    const { clientWidth: width, clientHeight: height } = byId("pane-0");
    if (!width || !height) return;
    const [least, most] = [this.about.finest_um / MOST_ENLARGEMENT, this.#wholePlace().um * MOST_ROOM];
    const um = Math.max(least, Math.min(place.um, most));
    const limits = (px) => ({ min_interval: px * least, max_interval: px * Math.max(least, most) });
    this.place = { ...place, um };
    this.across.setv({ start: place.x - (um * width) / 2, end: place.x + (um * width) / 2, ...limits(width) });
    this.down.setv({ start: place.y + (um * height) / 2, end: place.y - (um * height) / 2, ...limits(height) });
  }

  showWhole() {
    this.fit(this.#wholePlace());
  }

  showClosest() {
    this.fit({ ...this.place, um: this.about.finest_um });
  }

  // The pixels that fill a pane. `density` is their number along a pixel of the page.
  view(density = Math.min(devicePixelRatio, 2)) {
    const { clientWidth, clientHeight } = byId("pane-0");
    const scale = Math.min(density, MOST_PX / Math.max(clientWidth, clientHeight));
    const [width, height] = [clientWidth, clientHeight].map((side) => Math.max(1, Math.round(side * scale)));
    const um = (this.across.end - this.across.start) / width;
    return { left_um: this.across.start, top_um: this.down.end, um, width, height };
  }

  // The overview lies beneath, and fills the edges while the view moves.
  paint({ overview = true } = {}) {
    return this.#counted(async () => {
      await this.paintDetail();
      document.body.dataset.painted = Date.now();
      if (overview) await this.paintOverview();
    });
  }

  // The panes that are shown, side by side on one canvas.
  copy() {
    const parts = this.views.filter((_, index) => this.lookOf(index)).map((view) => view.export("png").canvas);
    const [{ width, height }] = parts;
    const canvas = element("canvas", { width: width * parts.length, height });
    parts.forEach((part, index) => canvas.getContext("2d").drawImage(part, index * width, 0));
    return canvas;
  }

  setDrawing(isDrawing) {
    for (const { plot, pan, pen } of this.panes) {
      plot.toolbar.active_drag = isDrawing ? pen : pan;
      (isDrawing ? pen : pan).active = true;
    }
  }

  // Tests and benchmarks wait for `data-pending` to be 0.
  async #counted(work) {
    document.body.dataset.pending = ++this.pending;
    try {
      await work();
    } finally {
      document.body.dataset.pending = --this.pending;
    }
  }

  #moved() {
    const { across, down } = this;
    const um = (across.end - across.start) / byId("pane-0").clientWidth;
    if (!Number.isFinite(um)) return;
    this.place = { x: (across.start + across.end) / 2, y: (down.start + down.end) / 2, um };
    this.handlers.moved(this.place);
    this.resting ??= this.#counted(async () => {
      await new Promise((done) => setTimeout(done, REST_MS));
      this.resting = null;
      await this.paint({ overview: false });
    });
  }

  #wholePlace() {
    const [width, height] = this.about.size_um;
    const { clientWidth, clientHeight } = byId("pane-0");
    return { x: width / 2, y: height / 2, um: 1.02 * Math.max(width / clientWidth, height / clientHeight) };
  }

  #wholeView() {
    const um = Math.max(0.005, Math.max(...this.about.size_um) / OVERVIEW_PX);
    const [width, height] = this.about.size_um.map((side) => Math.ceil(side / um));
    return { left_um: 0, top_um: 0, um, width, height };
  }

  #paint(kind, view) {
    const paintOne = async (pane, index) => {
      const look = this.lookOf(index);
      if (!look) return;
      const request = { ...view, ...look, ...(kind === "overview" && { outlines: "none", regions: false }) };
      const identity = JSON.stringify([request, kind === "detail" && this.handlers.revision()]);
      if (pane.painted[kind] === identity) return;
      const bitmap = await createImageBitmap(await ask("picture", request));
      pane.painted[kind] = identity;
      pane.plot.background_fill_color = look.base === "stain" ? "black" : "#EBEBEB";
      pane[kind].data = asImage(bitmap, view);
    };
    return Promise.all(this.panes.map(paintOne));
  }

  #pane(index) {
    const pan = new Bokeh.PanTool();
    const zoom = new Bokeh.WheelZoomTool({ speed: 1 / 300 });
    const plot = Bokeh.Plotting.figure({
      x_range: this.across,
      y_range: this.down,
      x_axis_type: null,
      y_axis_type: null,
      tools: [pan, zoom],
      toolbar_location: null,
      sizing_mode: "stretch_both",
      min_border: 0,
      outline_line_color: null,
      context_menu: null,
    });
    const field = (name) => ({ field: name });
    const [overview, detail] = ["overview", "detail"].map(() => {
      const source = new Bokeh.ColumnDataSource({ data: { image: [], x: [], y: [], dw: [], dh: [] } });
      const place = { x: field("x"), y: field("y"), dw: field("dw"), dh: field("dh") };
      plot.image_rgba({ image: field("image"), ...place, source });
      return source;
    });
    const strokes = new Bokeh.ColumnDataSource({ data: { xs: [], ys: [] } });
    const ink = plot.multi_line({ xs: field("xs"), ys: field("ys"), source: strokes, line_color: "#FF6A00", line_width: 3 });
    const pen = new Bokeh.FreehandDrawTool({ renderers: [ink] });
    plot.add_tools(pen);
    plot.toolbar.setv({ active_drag: pan, active_scroll: zoom });
    const dimensional = new Bokeh.MetricLength();
    plot.add_layout(new Bokeh.ScaleBar({ range: this.across, unit: "µm", dimensional, location: "bottom_right", margin: 8 }));

    const on = (name, handle) => plot.on_event(name, handle);
    on("mousemove", ({ x, y }) => this.handlers.pointed({ x_um: x, y_um: y }));
    on("mouseleave", () => this.handlers.pointed(null));
    on("panend", () => {
      const { xs, ys } = strokes.data;
      if (!xs.length) return;
      const points = Array.from(xs.at(-1), (x, corner) => [x, ys.at(-1)[corner]]);
      // The tool itself still has to finish the stroke.
      setTimeout(() => (strokes.data = { xs: [], ys: [] }));
      this.handlers.drawn(points.filter((point) => point.every(Number.isFinite)));
    });
    return { plot, pan, pen, overview, detail, painted: {} };
  }
}

// Bokeh puts an image's first row at its smallest y, which here is the top.
function asImage(bitmap, { left_um, top_um, um, width, height }) {
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.drawImage(bitmap, 0, 0);
  const pixels = new Uint32Array(context.getImageData(0, 0, width, height).data.buffer);
  const image = Bokeh.require("core/util/ndarray").ndarray(pixels, { dtype: "uint32", shape: [height, width] });
  return { image: [image], x: [left_um], y: [top_um], dw: [width * um], dh: [height * um] };
}
