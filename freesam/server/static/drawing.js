// Draws the picture, the masks, and the selected object's clicks and box on the stage.

import { colourOf } from "./objects.js";

const $ = (id) => document.getElementById(id);
const RING = 8; // screen pixels
const groups = new WeakMap(); // by mask

function element(tag, attributes, ...children) {
  const made = document.createElementNS($("stage").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const edged = (tag, attributes) => ["edge", "line"].map((kind) => element(tag, { ...attributes, class: kind }));

export function drawPicture(preview, { width, height }) {
  URL.revokeObjectURL($("picture").getAttribute("href"));
  const attributes = { href: URL.createObjectURL(preview), width, height };
  for (const [name, value] of Object.entries(attributes)) $("picture").setAttribute(name, value);
}

function groupOf(mask) {
  if (!groups.has(mask)) {
    const d = mask.outline;
    groups.set(mask, element("g", {}, element("path", { class: "inside", d }), ...edged("path", { d })));
  }
  return groups.get(mask);
}

// rows: {object, shown, selected}. Smaller masks are on top, as in the label image.
export function drawMasks(rows) {
  const largestFirst = rows.filter((row) => row.shown).sort((a, b) => b.shown.area - a.shown.area);
  const wanted = largestFirst.map(({ object, shown, selected }) => {
    const group = groupOf(shown);
    group.classList.toggle("selected", selected);
    group.style.setProperty("--colour", colourOf(object));
    return group;
  });
  // Groups that stay are not touched, so that the browser repaints only what changed.
  for (const group of [...$("masks").children]) if (!wanted.includes(group)) group.remove();
  wanted.forEach((group, index) => {
    const there = $("masks").children[index] ?? null;
    if (there !== group) $("masks").insertBefore(group, there);
  });
}

export function drawView({ corner, scale }) {
  $("scene").setAttribute("transform", `translate(${corner}) scale(${scale})`);
  $("scene").classList.toggle("magnified", scale > 4);
}

// dragged: the box that is being drawn on the stage, which takes the place of the object's marks.
export function drawMarks(view, object, dragged) {
  const { points = [], labels, box } = (!dragged && object) || {};
  const marks = points.map((point, index) => {
    const [cx, cy] = view.toStage(point);
    const parts = edged("circle", { cx, cy, r: RING });
    if (!labels[index]) parts.push(...edged("path", { d: `M${cx - RING / 2} ${cy}h${RING}` }));
    return element("g", { class: labels[index] ? "object" : "background" }, ...parts);
  });
  if (dragged || box) {
    const [x0, y0, x1, y1] = dragged ?? view.toStage(box);
    marks.push(element("g", { class: "box" }, ...edged("path", { d: `M${x0} ${y0}H${x1}V${y1}H${x0}Z` })));
  }
  $("marks").replaceChildren(...marks);
}
