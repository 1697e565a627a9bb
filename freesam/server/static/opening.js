// Opening pictures. One that fails leaves alone both the one that is shown and those that are still loading.

import { Picture, SAMPLE } from "./picture.js";
import { call } from "./server.js";
import { savedFile, savedTab } from "./storage.js";

export const about = call("about").then((reply) => reply.json());

async function pictureOf(file) {
  const limit = (await about).max_upload;
  if (file.size > limit) throw new Error(`larger than the limit of ${limit / 2 ** 20} MiB`);
  // A copy, since the file may be gone or changed by the time the server needs it again.
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error("a folder, or a file that cannot be read");
  });
  return new Picture(new Blob([bytes]), { name: file.name });
}

export class Opener {
  #pending = new Map(); // names, by their turn
  #turns = 0;
  #shown = 0;

  // Calls on.open(picture, preview, milliseconds or null), on.fail(message), and on.change() for `loading`.
  constructor(on) {
    this.on = on;
  }

  // The name of the picture that will replace the one that is shown, if any.
  get loading() {
    return [...this.#pending].findLast(([turn]) => turn > this.#shown)?.[1];
  }

  open(file) {
    return this.#load(file.name, () => pictureOf(file));
  }

  // What the tab showed before a reload, or else the sample.
  restore() {
    const facts = savedTab();
    if (!facts) return this.#load("coffee.jpg", () => new Picture(SAMPLE, { name: "coffee.jpg" }));
    return this.#load(facts.name, async () => new Picture(await savedFile(facts.id).catch(() => null), facts));
  }

  async #load(name, make) {
    const turn = ++this.#turns;
    this.#pending.set(turn, name);
    this.on.change();
    try {
      const picture = await make();
      const [start, isNew] = [performance.now(), !picture.facts.id];
      if (isNew) await picture.upload();
      const milliseconds = isNew ? performance.now() - start : null;
      const preview = await picture.preview();
      if (turn < this.#shown) return;
      this.#shown = turn;
      this.on.open(picture, preview, milliseconds);
    } catch (error) {
      if (turn >= this.#shown) this.on.fail(`${name}: ${error.message}`);
    } finally {
      this.#pending.delete(turn);
      this.on.change();
    }
  }
}
