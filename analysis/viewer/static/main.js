// The page: its settings, its controls, and what they ask of the server.
import { byId, element, key, showProblem, swatch } from "./dom.js";
import { MarkerList } from "./markers.js";
import { Panes } from "./panes.js";
import { ask, latestOnly, slide } from "./server.js";

const POLL_MS = 500;
const FIGURE_DENSITY = 2;
const POINTER_GAP_PX = 16;

addEventListener("unhandledrejection", ({ reason }) => showProblem(reason.message));

const names = await (await fetch("slides")).json();
byId("slide").append(...names.map((name, index) => new Option(name, index, false, index === slide)));
byId("slide").onchange = ({ target }) => (location.search = `slide=${target.value}`);

const about = await ask("about").catch((error) => {
  showProblem(error.message);
  throw error;
});
byId("statement").textContent = about.statement;

// How the slide is shown. It lasts as long as the tab, and goes on to the next slide of a cohort.
const usualLights = () => about.markers.map(({ is_on, colour, top }) => ({ is_on, colour, top }));
const panel = JSON.stringify(about.markers.map(({ name }) => name));
const shown = {
  layout: "side",
  opacity: 0.8,
  outlines: "cells",
  "on-he": true,
  "on-stain": false,
  "by-marker": "",
  layer: "none",
  hiddenTypes: [],
  lights: usualLights(),
  places: {},
  ...JSON.parse(sessionStorage.getItem(panel)),
};
const remember = () => sessionStorage.setItem(panel, JSON.stringify(shown));

let state = { analysis: null };
let revision = 0;
let dragged = null;
let penKind = null;

function lookOf(index) {
  const base = shown.layout === "side" ? ["he", "stain"][index] : index === 0 && shown.layout;
  if (!base) return null;
  const lights = shown.lights.flatMap(({ is_on, colour, top }, channel) => (is_on ? [{ channel, colour, top }] : []));
  const isWanted = (base !== "stain" && shown["on-he"]) || (base !== "he" && shown["on-stain"]);
  // Far out, cells are dots. All of them together would hide the H&E, so there they wait until some are picked.
  const arePicked = shown.hiddenTypes.length || shown["by-marker"] !== "";
  const isFarOut = panes.view().um > about.outlined_um && !arePicked && (base === "he" || !shown["on-stain"]);
  return {
    base,
    lights: base === "he" ? [] : lights,
    opacity: Number(shown.opacity),
    outlines: (isWanted && !isFarOut) || (dragged && index === 0) ? shown.outlines : "none",
    hidden_types: shown.hiddenTypes,
    by_marker: dragged?.[0] ?? (shown["by-marker"] === "" ? null : Number(shown["by-marker"])),
    dragged,
    layer: index === 0 ? shown.layer : "none",
  };
}

const panes = new Panes(about, lookOf, {
  revision: () => revision,
  moved(place) {
    shown.places[slide] = place;
    remember();
  },
  pointed: latestOnly(async (point) => showCell(point && state.analysis && penKind === null && (await ask("cell", point)))),
  drawn(points_um) {
    const name = penKind === "ignore" ? "" : byId("name").value;
    change("add-region", { name, kind: penKind, points_um }).then(() => (byId("name").value = ""));
    choosePen(null);
  },
});

const markers = new MarkerList(about.markers, shown.lights, {
  relit: repaint,
  dragged(channel, value) {
    dragged = [channel, value];
    panes.paint({ overview: false });
  },
  released(channel, value) {
    dragged = null;
    change("threshold", { channel, value });
  },
});

function repaint() {
  remember();
  byId("pane-1").hidden = shown.layout !== "side";
  byId("opacity-control").hidden = shown.layout !== "both";
  byId("layer-key").replaceChildren(...key(about.keys[shown.layer] ?? {}));
  byId("signs").replaceChildren(...key(shown["by-marker"] === "" ? {} : about.keys.signs));
  if (!panes.place) return;
  panes.fit();
  panes.paint();
}

// Changes go to the server in the order in which they were made.
let changes = Promise.resolve();
function change(action, request) {
  const done = changes.then(async () => {
    showProblem("");
    showState((await ask(action, request)) ?? state);
  });
  changes = done.catch((error) => showProblem(error.message));
  return changes;
}

function showState(fresh) {
  const isSame = JSON.stringify(fresh) === JSON.stringify(state);
  state = fresh;
  if (state.problem) showProblem(state.problem);
  if (state.is_analysing) setTimeout(async () => showState(await ask("state")), POLL_MS);
  const verb = state.analysis ? "Analyse again" : "Analyse";
  Object.assign(byId("analyse"), { disabled: state.is_analysing, textContent: state.is_analysing ? "Analysing…" : verb });
  byId("regions").replaceChildren(...state.regions.map(regionLine));
  if (state.analysis) showAnalysis(state.analysis);
  if (!isSame) revision += 1;
  panes.paint({ overview: false });
}

function showAnalysis(analysis) {
  byId("call").hidden = byId("cells").hidden = false;
  byId("phenotype").textContent = analysis.phenotype;
  byId("reason").textContent = analysis.reason;
  byId("notes").replaceChildren(...analysis.notes.map((note) => element("li", {}, note)));
  byId("outdated").hidden = !analysis.is_outdated;
  byId("types").replaceChildren(...analysis.types.map(typeLine));
  if (!dragged) markers.showGates(analysis);
}

function typeLine({ name, colour, cells }) {
  const box = element("input", { type: "checkbox", checked: !shown.hiddenTypes.includes(name) });
  box.onchange = () => {
    shown.hiddenTypes = [...shown.hiddenTypes.filter((each) => each !== name), ...(box.checked ? [] : [name])];
    repaint();
  };
  const label = element("label", {}, box, swatch(colour), name);
  return element("div", { className: "line" }, label, element("span", {}, cells.toLocaleString("en")));
}

function regionLine({ key, name, kind, mm2, colour }) {
  const title = [name, kind].filter(Boolean).join(", ") || "unnamed";
  const remove = element("button", { textContent: "Remove" });
  remove.onclick = () => confirm(`Remove the region “${title}”?`) && change("remove-region", { key });
  return element("div", { className: "line" }, element("span", {}, swatch(colour), `${title}: ${mm2.toFixed(3)} mm²`), remove);
}

let pointer = { clientX: 0, clientY: 0 };
addEventListener("pointermove", (event) => (pointer = event), true);

function showCell(cell) {
  const box = byId("pointed");
  box.hidden = !cell;
  if (!cell) return;
  const row = (className, ...texts) => element("tr", { className }, ...texts.map((text) => element("td", {}, text)));
  const rows = about.markers.map(({ name }, channel) => {
    const isPositive = cell.means[channel] > (state.analysis.thresholds[channel] ?? Infinity);
    const values = [cell.means[channel], cell.of_nucleus[channel]].map((value) => value.toFixed(3));
    return row(isPositive ? "positive" : "", name, ...values, isPositive ? "+" : "");
  });
  const given = cell.given_class ? `, given as ${cell.given_class}` : "";
  box.replaceChildren(
    element("b", {}, cell.type),
    `${given}, ${cell.area_um2.toFixed(0)} µm², ${cell.id}`,
    element("table", {}, row("", "", "cell", "nucleus"), ...rows),
  );
  box.style.left = `${Math.min(pointer.clientX + POINTER_GAP_PX, innerWidth - box.offsetWidth)}px`;
  box.style.top = `${Math.max(0, Math.min(pointer.clientY + POINTER_GAP_PX, innerHeight - box.offsetHeight))}px`;
}

function choosePen(kind) {
  penKind = kind;
  for (const button of byId("pens").querySelectorAll("button")) button.ariaPressed = button.dataset.kind === kind;
  byId("drawing-hint").hidden = kind === null;
  document.body.classList.toggle("drawing", kind !== null);
  panes.setDrawing(kind !== null);
}

for (const button of byId("pens").querySelectorAll("button")) {
  button.onclick = () => {
    const { kind } = button.dataset;
    const lacksName = kind === "" && !byId("name").value.trim();
    showProblem(lacksName ? "Type the region's name first." : "");
    if (lacksName) byId("name").focus();
    else choosePen(kind === penKind ? null : kind);
  };
}

byId("by-marker").append(...about.markers.map(({ name }, channel) => new Option(name, channel)));
for (const id of ["layout", "opacity", "outlines", "on-he", "on-stain", "by-marker", "layer"]) {
  const property = byId(id).type === "checkbox" ? "checked" : "value";
  byId(id)[property] = shown[id];
  byId(id).oninput = ({ target }) => {
    shown[id] = target[property];
    repaint();
  };
}
byId("usual").onclick = () => {
  shown.lights.splice(0, Infinity, ...usualLights());
  markers.showLights();
  repaint();
};
byId("whole").onclick = () => panes.showWhole();
byId("closest").onclick = () => panes.showClosest();
byId("analyse").onclick = () => change("analyse", {});

byId("save").onclick = async () => {
  await changes;
  const saved = await ask("save");
  if (!saved) return;
  const words = `Saved ${saved.files.join(" and ")}. To use them:\n`;
  const parts = saved.files.length ? [words, element("code", {}, saved.command)] : ["Nothing is drawn or set yet."];
  byId("saved").replaceChildren(...parts);
};

byId("figure").onclick = async () => {
  const view = panes.view(FIGURE_DENSITY);
  const looks = [0, 1].map(lookOf).filter(Boolean).map((look) => ({ ...view, ...look }));
  const href = URL.createObjectURL(await ask("figure", { looks }));
  element("a", { href, download: "virtual-stain.png" }).click();
};

// Paper has another shape than the window, so it gets a copy of what the panes show.
addEventListener("beforeprint", () => {
  byId("printed")?.remove();
  document.body.append(Object.assign(panes.copy(), { id: "printed" }));
});

repaint();
await panes.start(shown.places[slide]);
showState(await ask("state"));
