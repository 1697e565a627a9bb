// An image's objects, and their history. Coordinates are pixels of the upright, full-size image.

// None is blue or green, which would be lost against sky, water and leaves.
const COLOURS = ["#ff3fd8", "#ffd21f", "#ff7a1a", "#c07bff", "#ff4d6a", "#fff3b0", "#ffa8d9"];

export const colourOf = (object) => COLOURS[object.id % COLOURS.length];
export const promptOf = ({ box, points, labels }) => ({ box, points, labels });

export class Objects {
  #history = [];

  // A state is never changed in place. `selected` is an id, or null if the next click starts an object.
  constructor(state, onChange) {
    this.state = state ?? { objects: [], selected: null };
    this.onChange = onChange;
  }

  get all() {
    return this.state.objects;
  }

  get selected() {
    return this.all.find((object) => object.id === this.state.selected);
  }

  get canUndo() {
    return this.#history.length > 0;
  }

  #set(state) {
    this.state = state;
    this.onChange();
  }

  #edit(objects, selected = this.state.selected) {
    this.#history.push(this.state);
    this.#set({ objects, selected });
  }

  #start(prompt) {
    const id = (this.all.at(-1)?.id ?? -1) + 1;
    this.#edit([...this.all, { id, category: "", box: null, points: [], labels: [], ...prompt }], id);
  }

  #update(id, changes) {
    this.#edit(this.all.map((object) => (object.id === id ? { ...object, ...changes } : object)));
  }

  addPoint(point, label) {
    const { id, points = [], labels = [] } = this.selected ?? {};
    const prompt = { points: [...points, point], labels: [...labels, label] };
    if (this.selected) this.#update(id, prompt);
    else this.#start(prompt);
  }

  addBox(box) {
    this.#start({ box });
  }

  rename(id, category) {
    this.#update(id, { category });
  }

  select(selected) {
    this.#set({ ...this.state, selected });
  }

  delete(id) {
    const selected = this.state.selected === id ? null : this.state.selected;
    this.#edit(this.all.filter((object) => object.id !== id), selected);
  }

  clear() {
    this.#edit([], null);
  }

  undo() {
    if (this.canUndo) this.#set(this.#history.pop());
  }
}
