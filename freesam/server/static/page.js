// Connects the page's controls to its parts.

import { downloadCoco, downloadLabels, downloadMask } from "./downloads.js";
import { drawMarks, drawMasks, drawPicture, drawView } from "./drawing.js";
import { watchGestures } from "./gestures.js";
import { drawList } from "./list.js";
import { Masks } from "./masks.js";
import { Objects } from "./objects.js";
import { about, Opener } from "./opening.js";
import { SAMPLE } from "./picture.js";
import { savedObjects, saveFile, saveObjects, saveTab } from "./storage.js";
import { clamp, View } from "./view.js";

const $ = (id) => document.getElementById(id);
const THINNEST_BOX = 3; // screen pixels
const DOWNLOADS = { "download-labels": downloadLabels, "download-coco": downloadCoco, download: downloadMask };

let picture = null;
let masks = null;
let objects = new Objects(null, changed);
let notice = ""; // shown until the next edit

const opener = new Opener({ open: show, fail: say, change: draw });
const view = new View($("stage"), () => {
  drawView(view);
  drawMarks(view, objects.selected);
});
const duration = (milliseconds) => (milliseconds ? `${milliseconds.toFixed(0)} ms` : "–");
const rows = () =>
  objects.all.map((object) => ({ object, selected: object === objects.selected, ...masks.of(object) }));

function say(text) {
  notice = text;
  draw();
}

function draw() {
  const [all, loading] = [rows(), opener.loading];
  const [waiting, failed] = [all.some((row) => row.waiting), all.findIndex((row) => row.error)];
  drawMasks(all);
  drawMarks(view, objects.selected);
  drawList(all, objects);
  document.body.classList.toggle("loading", Boolean(loading));
  document.body.classList.toggle("waiting", waiting);
  $("waiting").hidden = !loading && !waiting;
  $("waiting").textContent = loading ? `Opening ${loading}…` : "Finding the mask…";
  $("message").textContent = notice || (failed < 0 ? "" : `Object ${failed + 1}: ${all[failed].error}`);
  $("undo").disabled = !objects.canUndo;
  $("next").disabled = !objects.selected;
  $("clear").disabled = !all.length;
  for (const id in DOWNLOADS) $(id).disabled = !all.length || !all.every((row) => row.mask);
  $("download").disabled ||= !objects.selected;
  const milliseconds = all.find((row) => row.selected)?.milliseconds;
  if (milliseconds) $("decoder").textContent = duration(milliseconds);
}

function changed() {
  notice = "";
  try {
    saveObjects(picture.facts.id, objects.state);
  } catch {
    notice = "the browser cannot store these objects: download them before you leave the page";
  }
  if (!objects.selected) setRemoving(false);
  masks.request(objects.all);
  draw();
}

function show(opened, preview, milliseconds) {
  const { id, name, width, height } = opened.facts;
  picture = opened;
  objects = new Objects(savedObjects(id), changed);
  masks = new Masks(picture, draw);
  masks.request(objects.all);
  saveTab(picture.source === SAMPLE ? null : picture.facts);
  if (picture.source instanceof Blob) {
    saveFile(id, picture.source).catch(() => say(`the browser cannot store ${name}: a reload may ask for it again`));
  }
  $("name").textContent = name;
  $("size").textContent = `${width} × ${height}`;
  $("encoder").textContent = duration(milliseconds);
  setRemoving(false);
  drawPicture(preview, picture.facts);
  view.fit([width, height]);
}

function open(file) {
  notice = "";
  opener.open(file);
}

function setRemoving(removing) {
  $("add").ariaPressed = !removing;
  $("remove").ariaPressed = removing;
}

const inPicture = (place) => view.toImage(place).map((value, index) => clamp(value, 0, view.size[index % 2]));

watchGestures($("stage"), view, {
  drag: (box) => drawMarks(view, objects.selected, box),
  click(place, isBackground) {
    const point = view.toImage(place);
    if (!picture || opener.loading || inPicture(place).some((value, axis) => value !== point[axis])) return;
    const label = isBackground || $("remove").ariaPressed === "true" ? 0 : 1;
    if (label || objects.selected) objects.addPoint(point, label);
    else say("click on the object first, or drag a box around it");
  },
  box(place) {
    if (!picture || opener.loading) return;
    const box = inPicture(place);
    if (Math.min(box[2] - box[0], box[3] - box[1]) * view.scale >= THINNEST_BOX) objects.addBox(box);
    else say("that box is flat, or outside the picture: drag from one corner of the object to the opposite one");
  },
});

// The clicked control loses the focus, so that Enter and Ctrl-Z are the page's again.
$("stage").addEventListener("pointerdown", () => document.activeElement.blur());
$("add").onclick = () => setRemoving(false);
$("remove").onclick = () => setRemoving(true);
$("next").onclick = () => objects.select(null);
$("undo").onclick = () => objects.undo();
$("clear").onclick = () => objects.clear();
$("zoom-in").onclick = () => view.move(1.5);
$("zoom-out").onclick = () => view.move(1 / 1.5);
$("fit").onclick = () => view.fit();
for (const [id, download] of Object.entries(DOWNLOADS)) {
  $(id).onclick = () => download(picture, rows()).catch((error) => say(error.message));
}
document.onkeydown = (event) => {
  if (event.target.matches("input")) return;
  if (event.key === "z" && (event.ctrlKey || event.metaKey)) objects.undo();
  if (event.key === "Enter" && !event.target.matches("button")) $("next").click();
};

$("open").onclick = () => $("file").click();
$("file").onchange = () => {
  if ($("file").files.length) open($("file").files[0]);
  $("file").value = "";
};
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dropping");
  if (event.dataTransfer.files.length) open(event.dataTransfer.files[0]);
  else say("that is not a file: save the image first");
};

opener.restore();
$("model").textContent = (await about).model;
