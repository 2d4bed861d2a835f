// The parts of the page that are read from the store. Each loads by itself and fails by itself.

import {fill, note} from "./dom.js";

// A part that is slow to answer is asked for less often, so that the page costs serving little.
const REST_PER_WAIT = 40;
const MOST_SLOWDOWN = 10;

// `name` is the id of its element. `load` gives null while there is nothing to ask for.
export class StoredPart {
  content = null;
  #dueMs = 0;
  #loading = null;  // stands for the one request whose answer is still wanted

  constructor(name, everyMs, load, show) {
    Object.assign(this, {name, everyMs, load, show});
  }

  // Ask again soon, as there is likely to be news.
  hurry() {
    this.#dueMs = 0;
  }

  // The question has changed, so neither what is shown nor what is on its way answers it.
  reset() {
    this.hurry();
    this.#loading = null;
    this.#clear();
  }

  async refreshIfDue() {
    if (this.#loading || Date.now() < this.#dueMs) return;
    const loading = this.#loading = {startedMs: Date.now()};
    this.#dueMs = loading.startedMs + this.everyMs;
    const [{value, reason: error}] = await Promise.allSettled([this.load()]);
    if (loading !== this.#loading) return;
    this.#loading = null;
    if (error) {
      const cause = error.fromDaemon ? error.message : "no answer came";
      this.#clear(`This cannot be shown: ${cause}.`);
    } else if (value) {
      const restMs = REST_PER_WAIT * (Date.now() - loading.startedMs);
      if (this.#dueMs) this.#dueMs += Math.min(restMs, MOST_SLOWDOWN * this.everyMs);
      this.content = value;
      this.show(value);
    } else {
      this.reset();
    }
  }

  #clear(failure = "") {
    this.content = null;
    fill(`#${this.name}`, []);
    note(`#${this.name}-note`, failure, Boolean(failure));
  }
}
