// The list of objects. Rows are reused, so that an answer from the server does not interrupt typing.

import { colourOf } from "./objects.js";

const list = document.getElementById("objects");
const template = document.getElementById("row").content.firstElementChild;

// rows: {object, shown, error, selected}
export function drawList(rows, objects) {
  while (list.children.length > rows.length) list.lastElementChild.remove();
  rows.forEach(({ object, shown, error, selected }, index) => {
    const row = list.children[index] ?? list.appendChild(template.cloneNode(true));
    const [select, category, area, score, remove] = row.querySelectorAll("button, input, .area, .score");
    if (selected && !row.classList.contains("selected")) row.scrollIntoView({ block: "nearest" });
    row.classList.toggle("selected", selected);
    row.style.setProperty("--colour", colourOf(object));
    select.textContent = index + 1;
    select.ariaLabel = select.title = `Select object ${index + 1}`;
    select.ariaPressed = selected;
    select.onclick = () => objects.select(selected ? null : object.id);
    if (category !== document.activeElement) category.value = object.category;
    category.onchange = () => objects.rename(object.id, category.value.trim());
    category.onkeydown = (event) => {
      if (event.key === "Enter") category.blur();
    };
    area.textContent = shown ? `${shown.area.toLocaleString("en")} px` : error ? "no mask" : "…";
    score.textContent = shown ? `score ${shown.predicted_iou.toFixed(2)}` : "";
    remove.ariaLabel = remove.title = `Delete object ${index + 1}`;
    remove.onclick = () => objects.delete(object.id);
  });
}
