// Draws an answer's explanation, for the playground and for the review page.

import { element } from "./dom.js";

export function showExplanation(section, { summary, neighbours, heat_map: heatMap }) {
  const parts = [element("h2", {}, "Why"), element("p", {}, summary)];
  if (heatMap) {
    const caption = "Orange marks what is unlike the good parts, and a box where to look.";
    parts.push(figure("heat", heatMap.image, "Heat map", caption));
  }
  if (neighbours.length) {
    const pictures = element("div", { className: "pictures" }, ...neighbours.map(neighbour));
    parts.push(element("h2", {}, "Nearest training images"), pictures);
  }
  section.replaceChildren(...parts);
  section.hidden = false;
}

function neighbour({ label, similarity, name, thumbnail }) {
  const lines = [label, `similarity ${similarity.toFixed(2)}`, name].filter(Boolean);
  return figure("", thumbnail, label, ...lines.map((line) => element("bdi", {}, line)));
}

function figure(className, src, alt, ...caption) {
  const picture = src ? [element("img", { src, alt })] : [];
  const text = element("figcaption", { className: "note" }, ...caption);
  return element("figure", { className }, ...picture, text);
}
