// Fills the report's Bokeh panes with the tiles that are in view. Lengths are in µm unless a name says otherwise.
const { panes, levels } = JSON.parse(document.getElementById("viewer").textContent);
while (!Bokeh.documents[0]?.is_idle) await new Promise((again) => setTimeout(again, 20));
const named = (name) => Bokeh.documents[0].get_model_by_name(name);
const { x_range: across, y_range: down } = named("pane 0");

function canvas(width, height) {
  return Object.assign(document.createElement("canvas"), { width, height }).getContext("2d");
}

async function decoded(url) {
  const image = new Image();
  await new Promise((onload, onerror) => Object.assign(image, { onload, onerror, src: url }));
  return image;
}

// Each layer with its colour, or with none if it has colours of its own.
function layersOf(index) {
  if (panes[index].layer !== null) return [[panes[index].layer, null]];
  const ticked = document.querySelectorAll(`input[data-pane="${index}"]:checked`);
  return [...ticked].map(({ dataset }) => [Number(dataset.layer), dataset.colour]);
}

// The box around all the tiles.
function boxAround(tiles) {
  const x = Math.min(...tiles.map(({ box }) => box[0]));
  const y = Math.min(...tiles.map(({ box }) => box[1]));
  const right = Math.max(...tiles.map(({ box }) => box[0] + box[2]));
  const bottom = Math.max(...tiles.map(({ box }) => box[1] + box[3]));
  return [x, y, right - x, bottom - y];
}

function tinted(image, colour, widthPx, heightPx) {
  const context = canvas(widthPx, heightPx);
  context.drawImage(image, 0, 0);
  context.globalCompositeOperation = "multiply";
  context.fillStyle = colour ?? "white";
  context.fillRect(0, 0, widthPx, heightPx);
  return context.canvas;
}

// The tiles as one picture, in which the markers' light adds up.
async function picture(tiles, layers) {
  if (!tiles.length) return { url: [], x: [], y: [], w: [], h: [] };
  const imagesOf = (tile) => Promise.all(layers.map(([layer]) => decoded(tile.pictures[layer])));
  const images = await Promise.all(tiles.map(imagesOf));
  const [x, y, w, h] = boxAround(tiles);
  const [umX, umY] = tiles[0].um;
  const sum = canvas(Math.round(w / umX), Math.round(h / umY));
  tiles.forEach(({ box }, tile) => {
    const placePx = [(box[0] - x) / umX, (box[1] - y) / umY, box[2] / umX, box[3] / umY].map(Math.round);
    const [, , widthPx, heightPx] = placePx;
    sum.globalCompositeOperation = "source-over";
    sum.fillRect(...placePx);
    sum.globalCompositeOperation = "lighter";
    layers.forEach(([, colour], layer) => {
      sum.drawImage(tinted(images[tile][layer], colour, widthPx, heightPx), ...placePx);
    });
  });
  return { url: [sum.canvas.toDataURL()], x: [x], y: [y], w: [w], h: [h] };
}

// The tiles of the coarsest level that is sharp on this screen. None if that is the overview, which is always drawn.
function tilesInView() {
  const umPerPixel = (across.end - across.start) / document.getElementById("plot-0").clientWidth / devicePixelRatio;
  const level = levels.findLast(({ um }) => um <= umPerPixel) ?? levels[0];
  const seen = ({ box: [x, y, w, h] }) => x < across.end && x + w > across.start && y < down.start && y + h > down.end;
  return level === levels.at(-1) ? [] : level.tiles.filter(seen);
}

// One drawing at a time, so that an older one never lands on a newer.
let drawing = Promise.resolve();
let pending = 0;
function draw(kinds, indices = [...panes.keys()]) {
  document.body.dataset.pending = ++pending;
  drawing = drawing.then(async () => {
    for (const kind of kinds) {
      const tiles = kind === "overview" ? levels.at(-1).tiles : tilesInView();
      for (const index of indices) named(`${kind} ${index}`).data = await picture(tiles, layersOf(index));
    }
    document.body.dataset.pending = --pending;
  });
}

// Detail is drawn once the view has rested this long.
const REST_MS = 120;
let timer;
for (const range of [across, down]) {
  range.change.connect(() => {
    clearTimeout(timer);
    timer = setTimeout(() => draw(["detail"]), REST_MS);
  });
}
for (const box of document.querySelectorAll("input[data-pane]")) {
  box.onchange = () => draw(["detail", "overview"], [Number(box.dataset.pane)]);
}
const whole = [across, down].map(({ start, end }) => ({ start, end }));
document.getElementById("reset").onclick = () => [across, down].forEach((range, axis) => range.setv(whole[axis]));
document.getElementById("outline").onchange = ({ target }) => {
  for (const index of panes.keys()) named(`outline ${index}`)?.setv({ visible: target.checked });
};
draw(["overview", "detail"]);
