// Coordinates are pixels of the upright, full-size image, however large it is shown.

const $ = (id) => document.getElementById(id);
const DRAG = 5; // screen pixels: a longer drag is a box, not a click

let picture = null; // {key, name, width, height}
let steps = []; // {point: [x, y, label]} or {box: [x0, y0, x1, y1]}; the last box counts
let drag = null;
let maxUpload = Infinity;
// Each request takes a number. Only the answer to the latest is shown.
let pictureTurn = 0;
let maskTurn = 0;

function say(text, isError = false) {
  $("message").textContent = text;
  $("message").classList.toggle("error", isError);
}

async function post(path, body, type) {
  const headers = type ? { "Content-Type": type } : {};
  const response = await fetch(path, { method: "POST", body, headers }).catch(() => {
    throw new Error("no answer from the server: is freesam demo still running?");
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  throw new Error(answer.error ?? `the server answered ${response.status} ${response.statusText}`);
}

function currentPrompt() {
  const points = steps.filter((step) => step.point).map((step) => step.point);
  return { points, box: steps.findLast((step) => step.box)?.box ?? null };
}

const ask = (what) => post(`pictures/${picture.key}/${what}`, JSON.stringify(currentPrompt()), "application/json");
const milliseconds = (value) => `${value.toFixed(value < 100 ? 1 : 0)} ms`;

// Without a file, opens the sample. The current image stays if the new one is rejected.
async function openPicture(file) {
  const turn = ++pictureTurn;
  const name = file ? file.name : "coffee.jpg";
  document.body.classList.add("busy");
  say(`Embedding ${name}…`);
  try {
    if (file?.size > maxUpload) throw new Error(`larger than the page's limit of ${maxUpload / 2 ** 20} MiB`);
    await file?.slice(0, 1).arrayBuffer().catch(() => {
      throw new Error("a folder, or a file that cannot be read");
    });
    const answer = await (await post(file ? "pictures" : "sample", file)).json();
    const preview = Object.assign($("picture").cloneNode(), { src: `pictures/${answer.key}/preview.jpg` });
    await preview.decode();
    if (turn !== pictureTurn) return;
    picture = { ...answer, name };
    $("picture").replaceWith(preview);
    $("stage").style.setProperty("--ratio", answer.width / answer.height);
    $("stage").hidden = false;
    $("marks").setAttribute("viewBox", `0 0 ${answer.width} ${answer.height}`);
    $("name").textContent = name;
    $("size").textContent = `${answer.width} × ${answer.height}`;
    $("encoder").textContent = milliseconds(answer.encoder_ms);
    say("");
    setSteps([]);
  } catch (error) {
    if (turn === pictureTurn) say(`${name}: ${error.message}`, true);
  } finally {
    if (turn === pictureTurn) document.body.classList.remove("busy");
  }
}

async function setSteps(next) {
  const turn = ++maskTurn;
  steps = next;
  drag = null;
  drawMarks();
  $("undo").disabled = $("clear").disabled = !steps.length;
  $("download").disabled = true;
  let answer = null;
  let problem = "";
  try {
    if (steps.length) answer = await (await ask("mask")).json();
  } catch (error) {
    problem = error.message;
  }
  if (turn !== maskTurn) return;
  say(problem, true);
  if (answer) $("mask").src = answer.stencil;
  $("mask").hidden = $("download").disabled = !answer;
  $("decoder").textContent = answer ? milliseconds(answer.decoder_ms) : "";
  $("score").textContent = answer ? answer.score.toFixed(3) : "";
  $("area").textContent = answer ? `${answer.area.toLocaleString("en")} px` : "";
}

function drawMarks(box = currentPrompt().box) {
  const path = (d, kind) => {
    const element = document.createElementNS($("marks").namespaceURI, "path");
    element.setAttribute("d", d);
    element.setAttribute("class", kind);
    return element;
  };
  const marks = currentPrompt().points.flatMap(([x, y, label]) =>
    ["ring", label ? "object" : "background"].map((kind) => path(`M${x} ${y}h0.001`, kind)),
  );
  if (box) marks.push(path(`M${box[0]} ${box[1]}H${box[2]}V${box[3]}H${box[0]}Z`, "box"));
  $("marks").replaceChildren(...marks);
}

function position(event) {
  const shown = $("stage").getBoundingClientRect();
  const along = (fraction, size) => Math.min(Math.max(fraction, 0), 1) * size;
  return [
    along((event.clientX - shown.left) / shown.width, picture.width),
    along((event.clientY - shown.top) / shown.height, picture.height),
  ];
}

// The box from where the pointer went down to `event`; null while that is still a click.
function draggedBox(event) {
  if (drag.button !== 0 || Math.hypot(event.clientX - drag.clientX, event.clientY - drag.clientY) < DRAG) return null;
  const [[x0, y0], [x1, y1]] = [position(drag), position(event)];
  return [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
}

function undo() {
  if (steps.length) setSteps(steps.slice(0, -1));
}

async function download() {
  const name = `${picture.name.replace(/(.)\.[^.]*$/, "$1")}-mask.png`;
  try {
    const href = URL.createObjectURL(await (await ask("mask.png")).blob());
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    say(error.message, true);
  }
}

$("stage").onpointerdown = (event) => {
  if (![0, 2].includes(event.button) || document.body.classList.contains("busy")) return;
  drag = event;
  $("stage").setPointerCapture(event.pointerId);
};
$("stage").onpointermove = (event) => {
  if (drag) drawMarks(draggedBox(event) ?? undefined);
};
$("stage").onpointerup = (event) => {
  if (!drag) return;
  const box = draggedBox(event);
  const label = drag.button === 2 || drag.shiftKey ? 0 : 1;
  setSteps([...steps, box ? { box } : { point: [...position(drag), label] }]);
};
$("stage").onpointercancel = () => {
  drag = null;
  drawMarks();
};
$("stage").oncontextmenu = (event) => event.preventDefault();
$("open").onclick = () => $("file").click();
$("file").onchange = () => {
  if ($("file").files.length) openPicture($("file").files[0]);
  $("file").value = "";
};
$("undo").onclick = undo;
$("clear").onclick = () => setSteps([]);
$("download").onclick = download;
document.onkeydown = (event) => {
  if (event.key === "z" && (event.ctrlKey || event.metaKey)) undo();
};
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dropping");
  if (event.dataTransfer.files.length) openPicture(event.dataTransfer.files[0]);
  else say("that is not a file: save the image first", true);
};

openPicture();
const about = await (await fetch("about")).json();
$("model").textContent = about.model;
maxUpload = about.max_upload;
