// The list of markers: for each, how it is shown, how far it is validated, and its histogram with its threshold.
import { byId } from "./dom.js";

const THRESHOLD_STEPS = 500;

export class MarkerList {
  // `lights` is changed in place.
  constructor(markers, lights, handlers) {
    Object.assign(this, { markers, lights, handlers });
    this.rows = markers.map((marker, channel) => this.#row(marker, channel));
    byId("markers").append(...this.rows.map(({ root }) => root));
    this.showLights();
  }

  showLights() {
    this.rows.forEach(({ part }, channel) => {
      const { is_on, colour, top } = this.lights[channel];
      part(".on").checked = is_on;
      part(".colour").value = colour;
      part(".brightness").value = -Math.log10(top);
      part(".scale").textContent = `Shown from 0 to ${top.toPrecision(2)} of its fixed scale (${this.markers[channel].scale}).`;
    });
  }

  showGates({ histograms, thresholds }) {
    this.rows.forEach(({ part }, channel) => {
      const { most, counts } = histograms[channel];
      part(".gate").hidden = false;
      part("path").setAttribute("d", bars(counts));
      part(".most").textContent = most;
      Object.assign(part(".threshold"), { max: most, step: most / THRESHOLD_STEPS });
      this.#showThreshold(channel, thresholds[channel]);
    });
  }

  #showThreshold(channel, value) {
    const { part } = this.rows[channel];
    part(".threshold").value = value ?? 1;
    part(".threshold").classList.toggle("unset", value === null);
    part(".above").textContent = value === null ? "no threshold yet" : `a cell is positive above ${value.toFixed(3)}`;
  }

  #row({ name, standing }, channel) {
    const root = byId("marker").content.firstElementChild.cloneNode(true);
    const part = (selector) => root.querySelector(selector);
    part("b").textContent = name;
    part(".standing").textContent = standing.text;
    part(".standing").classList.toggle("doubted", standing.is_doubted);

    const relit = (change) => (event) => {
      change(this.lights[channel], event.target);
      this.showLights();
      this.handlers.relit();
    };
    part(".on").oninput = relit((light, box) => (light.is_on = box.checked));
    part(".colour").oninput = relit((light, { value }) => (light.colour = value));
    part(".brightness").oninput = relit((light, { value }) => (light.top = 10 ** -value));
    part(".alone").onclick = relit((light) => this.lights.forEach((each) => (each.is_on = each === light)));
    part(".threshold").oninput = ({ target }) => {
      this.#showThreshold(channel, target.valueAsNumber);
      this.handlers.dragged(channel, target.valueAsNumber);
    };
    part(".threshold").onchange = ({ target }) => this.handlers.released(channel, target.valueAsNumber);
    part(".reset").onclick = () => this.handlers.released(channel, null);
    return { root, part };
  }
}

// As an SVG path in the unit square. Heights are square roots, so that a few positive cells still show.
function bars(counts) {
  const highest = Math.sqrt(Math.max(1, ...counts));
  const steps = counts.map((count, bin) => `V${1 - Math.sqrt(count) / highest}H${(bin + 1) / counts.length}`);
  return `M0 1${steps.join("")}V1Z`;
}
