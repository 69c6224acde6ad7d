// The classes on offer to a reviewer: their order, their keys, and the search among them.

import { element } from "./dom.js";

const KEYS = [..."1234567890"];
const MOST_SHOWN = 20;
const STORED = `class keys ${location.pathname}`;

let keys = null; // By class. Once a key is given, it keeps its meaning in this browser.

const folded = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();

/** A few classes all get keys at once. Among many, a class gets one when it is first `used`. */
export function giveKeys(classes, added, used) {
  keys ??= new Map(JSON.parse(localStorage[STORED] ?? "[]").filter(([name]) => classes.includes(name)));
  const known = classes.filter((name) => !added.includes(name));
  const digits = known.filter((name) => KEYS.includes(name)); // No other class may take their keys.
  for (const name of [...digits, ...(known.length <= KEYS.length ? classes : []), ...(used ? [used] : [])]) {
    const free = KEYS.filter((key) => ![...keys.values()].includes(key));
    const key = KEYS.includes(name) ? free.find((each) => each === name) : free[0];
    if (key && !keys.has(name)) keys.set(name, key);
  }
  localStorage[STORED] = JSON.stringify([...keys]);
}

/** While all fit, they keep their places from image to image. */
export function offered(classes, suggestions, query) {
  if (query) return matching(classes, folded(query));
  if (classes.length <= MOST_SHOWN) return classes;
  const first = [...keys.keys(), ...suggestions.keys()].filter((name) => classes.includes(name));
  return [...new Set([...first, ...classes])];
}

/** Those that hold every word, and then the near misses, so that a typing error makes no class. */
function matching(classes, query) {
  const words = query.split(/\s+/);
  const slips = query.length < 3 ? 0 : Math.ceil(query.length / 4);
  const rank = (name) => {
    if (words.every((word) => name.includes(word))) return name === query ? 0 : name.startsWith(query) ? 1 : 2;
    const distance = Math.abs(name.length - query.length) > slips ? Infinity : editDistance(name, query);
    return distance <= slips ? 2 + distance : Infinity;
  };
  return classes
    .map((name) => [name, rank(folded(name))])
    .filter(([, order]) => order < Infinity)
    .sort(([, a], [, b]) => a - b)
    .map(([name]) => name);
}

/** Damerau's: two letters that changed places count as one slip. */
function editDistance(a, b) {
  const table = Array.from({ length: a.length + 1 }, (_, i) => Array.from({ length: b.length + 1 }, (_, j) => i + j));
  for (let i = 1; i <= a.length; i++) {
    for (let j = 1; j <= b.length; j++) {
      const swapped = a[i - 1] === b[j - 2] && a[i - 2] === b[j - 1] ? table[i - 2][j - 2] + 1 : Infinity;
      const replaced = table[i - 1][j - 1] + (a[i - 1] !== b[j - 1]);
      table[i][j] = Math.min(table[i - 1][j] + 1, table[i][j - 1] + 1, replaced, swapped);
    }
  }
  return table[a.length][b.length];
}

export function choiceButtons(names, suggestions, withKeys, choose) {
  return names.slice(0, MOST_SHOWN).map((name) => {
    const key = (withKeys && keys.get(name)) || "";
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
