// Making elements. Text is only ever set as text, so nothing that a user has named becomes markup.
export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function swatch(colour) {
  const made = element("span", { className: "swatch" });
  made.style.background = colour;
  return made;
}

export function key(colours) {
  return Object.entries(colours).map(([name, colour]) => element("span", { className: "key" }, swatch(colour), name));
}

export function showProblem(text) {
  Object.assign(byId("problem"), { textContent: text, hidden: !text });
}
