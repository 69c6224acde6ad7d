// Draws an answer's explanation, for the playground and for the review page.

import { element } from "./dom.js";

const NO_PICTURES = "This bundle holds no pictures of its training images. " +
  "To see them here, fit it again with --thumbnails.";

export function showExplanation(section, { summary, neighbours, candidates, heat_map: heatMap }) {
  const parts = [element("h2", {}, "Why"), element("p", {}, summary)];
  if (heatMap) {
    const caption = "Orange marks what is unlike the good parts, and a box where to look.";
    parts.push(figure("heat", heatMap.image, "Heat map", caption));
  }
  const groups = candidates.length
    ? candidates.map((each) => [["Nearest training images of ", element("bdi", {}, each.label)], each.neighbours])
    : [[["Nearest training images"], neighbours]];
  for (const [heading, images] of groups.filter(([, images]) => images.length)) {
    parts.push(element("h2", {}, ...heading), element("div", { className: "pictures" }, ...images.map(neighbour)));
  }
  if (!heatMap && !groups.some(([, images]) => images.some((each) => each.thumbnail))) {
    parts.push(element("p", { className: "note" }, NO_PICTURES));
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
