// Where the picture lies on the stage: zooming, panning, and converting positions.

const MARGIN = 20; // screen pixels around a fitted picture, in which a box can start
const LARGEST_SCALE = 32; // screen pixels per image pixel

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export class View {
  size = [1, 1]; // the picture's width and height
  scale = 1;
  corner = [0, 0];
  #fitted = true;

  constructor(stage, onChange) {
    this.stage = stage;
    this.onChange = onChange;
    new ResizeObserver(() => this.#place(this.#fitted ? 0 : this.scale, this.corner)).observe(stage.parentNode);
  }

  get #room() {
    const { width, height } = this.stage.getBoundingClientRect();
    return [width, height];
  }

  #allowed(scale) {
    const fit = Math.min(...this.#room.map((room, axis) => Math.max(room - 2 * MARGIN, 1) / this.size[axis]));
    this.#fitted = scale <= fit;
    return clamp(scale, fit, Math.max(LARGEST_SCALE, 4 * fit));
  }

  // A picture that is smaller than the stage is centred, and a larger one leaves at most the margin.
  #place(scale, corner) {
    this.scale = this.#allowed(scale);
    this.corner = this.#room.map((room, axis) => {
      const spare = room - this.size[axis] * this.scale;
      return spare >= 2 * MARGIN ? spare / 2 : clamp(corner[axis], spare - MARGIN, MARGIN);
    });
    this.onChange();
  }

  fit(size = this.size) {
    this.size = size;
    this.#place(0, this.corner);
  }

  // Zooms by `factor`, and moves what was at `from` on the stage to `to`.
  move(factor, from = this.#room.map((room) => room / 2), to = from) {
    const [held, scale] = [this.toImage(from), this.#allowed(this.scale * factor)];
    this.#place(scale, held.map((value, axis) => to[axis] - value * scale));
  }

  // These two take a point or a box.
  toImage(place) {
    return place.map((value, index) => (value - this.corner[index % 2]) / this.scale);
  }

  toStage(place) {
    return place.map((value, index) => value * this.scale + this.corner[index % 2]);
  }
}
