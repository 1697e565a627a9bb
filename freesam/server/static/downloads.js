// The three downloads. rows: {object, mask, selected} for each object, in the order of their numbers.

import { promptOf } from "./objects.js";

function save(picture, ending, blob) {
  const href = URL.createObjectURL(blob);
  const download = `${picture.facts.name.replace(/(.)\.[^.]*$/, "$1")}-${ending}`;
  Object.assign(document.createElement("a"), { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export async function downloadLabels(picture, rows) {
  const prompts = rows.map(({ object }) => promptOf(object));
  save(picture, "labels.png", await picture.file("labels.png", { prompts }));
}

export async function downloadMask(picture, rows) {
  const { box, points, labels } = rows.find((row) => row.selected).object;
  const prompt = { box, points: points.map((point, index) => [...point, labels[index]]) };
  save(picture, "mask.png", await picture.file("mask.png", prompt));
}

export async function downloadCoco(picture, rows) {
  const { name, width, height } = picture.facts;
  const categoryOf = ({ object }) => object.category || "object";
  const names = [...new Set(rows.map(categoryOf))].sort();
  const annotations = rows.map((row, index) => {
    const { segmentation, bbox, area, predicted_iou } = row.mask;
    const ids = { id: index + 1, image_id: 1, category_id: names.indexOf(categoryOf(row)) + 1 };
    return { ...ids, bbox, area, iscrowd: 0, predicted_iou, segmentation };
  });
  const dataset = {
    info: {},
    licenses: [],
    categories: names.map((category, index) => ({ id: index + 1, name: category })),
    images: [{ id: 1, file_name: name, width, height }],
    annotations: annotations.filter(({ area }) => area),
  };
  save(picture, "coco.json", new Blob([JSON.stringify(dataset)], { type: "application/json" }));
}
