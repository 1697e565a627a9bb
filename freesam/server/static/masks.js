// The masks of a picture's objects, by their prompts: so a late answer is never taken for a newer one.

import { promptOf } from "./objects.js";
import { outlineOf } from "./outline.js";

const keyOf = (object) => JSON.stringify([object.id, promptOf(object)]);

export class Masks {
  #entries = new Map(); // {waiting}, {error} or {mask, milliseconds}
  #latest = new Map(); // by an object's id, the last mask that it had

  constructor(picture, onAnswer) {
    this.picture = picture;
    this.onAnswer = onAnswer;
  }

  // Asks for the masks that are missing or that failed, and forgets those that no object has.
  request(objects) {
    const before = this.#entries;
    this.#entries = new Map();
    this.#latest = new Map(objects.map(({ id }) => [id, this.#latest.get(id)]));
    for (const object of objects) {
      const key = keyOf(object);
      const known = before.get(key);
      this.#entries.set(key, known && !known.error ? known : this.#ask(promptOf(object)));
    }
  }

  #ask(prompt) {
    const entry = { waiting: true };
    const start = performance.now();
    this.picture
      .mask(prompt)
      .then((mask) => {
        entry.milliseconds = performance.now() - start;
        entry.mask = { ...mask, outline: outlineOf(mask.segmentation) };
      })
      .catch((error) => (entry.error = error.message))
      .finally(() => {
        entry.waiting = false;
        this.onAnswer();
      });
    return entry;
  }

  // `shown` is the object's mask, or until that arrives its last one.
  of(object) {
    const entry = this.#entries.get(keyOf(object));
    if (!entry.waiting) this.#latest.set(object.id, entry.mask);
    return { ...entry, shown: this.#latest.get(object.id) };
  }
}
