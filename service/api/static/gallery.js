// The list of the images tried, of which one is selected.

import { element } from "./dom.js";
import { verdict } from "./words.js";

const SIGNS = { sure: "✓", unsure: "?", foreign: "!", failed: "×", waiting: "…" };

export class Gallery {
  selected = null;
  #list;
  #onSelect;
  #buttons = new Map();

  constructor(list, onSelect) {
    this.#list = list;
    this.#onSelect = onSelect;
  }

  /** Each has a `name` and a `file`, and later an `original` inspection or a `problem`. */
  get entries() {
    return [...this.#buttons.keys()];
  }

  /** The newest come first, in the order given. */
  add(entries) {
    const items = entries.map((entry) => {
      const button = element("button", { type: "button", onclick: () => this.select(entry) });
      this.#buttons.set(entry, button);
      this.update(entry);
      return element("li", {}, button);
    });
    this.#list.prepend(...items);
    this.#list.scrollTo(0, 0);
  }

  select(entry) {
    this.selected = entry;
    for (const [other, button] of this.#buttons) button.ariaCurrent = String(other === entry);
    this.#onSelect(entry);
  }

  update(entry, promises) {
    const { name, original, problem } = entry;
    const { tone, badge } = original
      ? verdict(original.answer, promises)
      : { tone: problem ? "failed" : "waiting", badge: problem?.message ?? "Waiting" };
    const button = this.#buttons.get(entry);
    button.dataset.tone = tone;
    button.title = button.ariaLabel = `${name}. ${badge}`;
    button.replaceChildren(
      original ? element("img", { src: original.seen, alt: "" }) : element("bdi", {}, name),
      element("i", { className: "sign" }, SIGNS[tone]),
    );
  }
}
