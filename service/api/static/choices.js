// The classes on offer to a reviewer: their order, their keys, and the search among them.

import { element } from "./dom.js";

const KEYS = "1234567890";

const folded = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();

/** A few classes keep their places, so that each key keeps its meaning from image to image. */
export function offered(classes, suggestions, recent, query) {
  if (query) return matching(classes, folded(query));
  if (classes.length <= KEYS.length) return classes;
  const first = [...suggestions.keys(), ...recent].filter((name) => classes.includes(name));
  return [...new Set([...first, ...classes])];
}

function matching(classes, query) {
  const words = query.split(/\s+/);
  const rank = (name) => (name === query ? 0 : name.startsWith(query) ? 1 : 2);
  return classes
    .map((name) => [name, folded(name)])
    .filter(([, plain]) => words.every((word) => plain.includes(word)))
    .sort(([, a], [, b]) => rank(a) - rank(b))
    .map(([name]) => name);
}

/** Where a class is named by a digit, no other class may have that digit's key. */
export function choiceButtons(names, suggestions, withKeys, choose) {
  const shown = names.slice(0, KEYS.length);
  const free = [...KEYS].filter((key) => !shown.includes(key));
  return shown.map((name) => {
    const key = !withKeys ? "" : /^\d$/.test(name) ? name : free.shift();
    const share = suggestions.has(name) ? `${Math.round(100 * suggestions.get(name))}%` : "";
    return element(
      "button",
      { type: "button", ariaKeyShortcuts: key, onclick: () => choose(name) },
      element("kbd", {}, key),
      element("bdi", {}, name),
      element("span", { className: "number note" }, share),
    );
  });
}
