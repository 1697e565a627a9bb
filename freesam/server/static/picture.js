// An image on the server, which is uploaded again whenever the server has dropped it.

import { call } from "./server.js";

export const SAMPLE = "sample";
const PREVIEW_SIDE = 4096;

export class Picture {
  #upload = null;

  // source: a Blob, SAMPLE, or null if the browser no longer has the file.
  constructor(source, facts) {
    this.source = source;
    this.facts = facts; // {name, id, width, height}
  }

  // Calls that overlap share one upload.
  upload() {
    this.#upload ??= this.#send().finally(() => (this.#upload = null));
    return this.#upload;
  }

  async #send() {
    const reply = await (this.source === SAMPLE ? call("sample", {}) : call("v1/images", this.source));
    const { key, id = key, width, height } = await reply.json();
    Object.assign(this.facts, { id, width, height });
  }

  // dropped: the status by which the route says that it does not have the image.
  async #call(path, body, dropped) {
    try {
      return await call(path, body);
    } catch (error) {
      if (error.status !== dropped) throw error;
      if (!this.source) throw new Error("the server dropped this image. Open it again: its objects are kept");
      await this.upload();
      return call(path, body);
    }
  }

  async mask(prompt) {
    const reply = await this.#call(`v1/images/${this.facts.id}/masks`, { prompts: [prompt] }, 404);
    return (await reply.json()).masks[0];
  }

  async file(name, body) {
    return (await this.#call(`pictures/${this.facts.id}/${name}`, body, 400)).blob();
  }

  preview() {
    return this.file(`preview.jpg?side=${PREVIEW_SIDE}`);
  }
}
