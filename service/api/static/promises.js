// How the promises stand: warnings above every view, and a chart for each promise.

import { $, element } from "./dom.js";
import { post, reveal } from "./requests.js";
import { count } from "./words.js";

const [WIDTH, HEIGHT, LEFT, BOTTOM] = [320, 130, 34, 16];
const STANDINGS = {
  broken: ["foreign", "Broken"],
  kept: ["sure", "Kept"],
  open: ["quiet", "Not shown to be broken"],
  untested: ["quiet", "No labels yet"],
};

const percent = (share) => `${Number((100 * share).toPrecision(2))}%`;
const moment = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

let shown = "";

export async function showWarnings() {
  const { broken, blind } = await post("review/warnings");
  const state = JSON.stringify([broken, blind]);
  if (state === shown) return; // A screen reader would say it again.
  shown = state;
  const warning = (tone, ...parts) => withTone(element("p", {}, ...parts), tone);
  const lead = element("strong", {}, broken.length > 1 ? "Promises are broken. " : "A promise is broken. ");
  $("warnings").replaceChildren(
    ...(broken.length ? [warning("foreign", lead, element("bdi", {}, broken[0]), " See Promises for what to do.")] : []),
    ...blind.map((text) => warning("unsure", text)),
  );
  document.title = `${broken.length ? "⚠ Promise broken · " : ""}Review · Demur`;
}

export async function openPromises() {
  const { model, audit, promises, not_shown: hidden, advice, remarks } = await post("review/promises");
  await showWarnings();
  $("advice").replaceChildren(...advice.map((text) => element("li", {}, text)));
  $("remarks").textContent = remarks.join(" ");
  $("audit-counts").textContent = `Of the ${count(audit.captured)} audit images of ${model}, ` +
    `${count(audit.labelled)} are labelled and ${count(audit.skipped)} skipped.`;
  $("rates").replaceChildren(...promises.map(card));
  $("chart-note").textContent = "The band is the interval that the labelled images up to that time give. " +
    "A promise is broken when all of it lies above the dashed limit." +
    (hidden ? ` GET /model has ${count(hidden)} more promises.` : "");
  reveal("standing", "promises");
}

function card({ title, certified, standing, rate, history }) {
  const [tone, words] = STANDINGS[standing];
  const figures = rate.labelled
    ? `Recently between ${percent(rate.lower)} and ${percent(rate.upper)}. In all, ${count(rate.wrong)} of ${count(rate.labelled)} images.`
    : "";
  const section = element(
    "section",
    { className: "card" },
    element("div", { className: "row" }, element("h2", {}, element("bdi", {}, title)), element("span", { className: "badge" }, words)),
    element("p", {}, `The limit is ${percent(rate.limit)}${certified ? "" : ", and is not certified"}. ${figures}`),
    ...(rate.since ? [element("p", {}, `The failures began about ${moment(rate.since)}.`)] : []),
    ...(rate.labelled ? [chart(history, rate.limit)] : []),
  );
  return withTone(section, tone);
}

/** The scale is a square root, so that a small limit stays apart from zero under a wide band. */
function chart(history, limit) {
  const points = history.length > 1 ? history : [history[0], history[0]];
  const [first, last] = [points[0].time, points.at(-1).time];
  const top = Math.min(1, 1.5 * Math.max(2 * limit, ...points.slice(points.length >> 1).map((each) => each.upper)));
  const x = ({ time }, at) => LEFT + (WIDTH - LEFT) * (last > first ? (time - first) / (last - first) : at);
  const y = (rate) => (HEIGHT - BOTTOM) * (1 - Math.sqrt(Math.min(1, rate / top)));
  const edge = (side) => points.map((each, at) => `${x(each, at)},${y(each[side])}`);
  const line = (rate, name) => svg("line", { class: name, x1: LEFT, x2: WIDTH, y1: y(rate), y2: y(rate) });
  const label = (text, at, height, anchor) => svg("text", { x: at, y: height, "text-anchor": anchor }, text);
  return svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "The interval over time, against the limit" },
    line(0, "ground"),
    svg("polygon", { class: "band", points: [...edge("upper"), ...edge("lower").reverse()].join(" ") }),
    line(limit, "limit"),
    ...[limit, top].map((rate) => label(percent(rate), LEFT - 4, y(rate) + 3, "end")),
    label(moment(1000 * first), LEFT, HEIGHT, "start"),
    label(moment(1000 * last), WIDTH, HEIGHT, "end"),
  );
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function withTone(node, tone) {
  node.dataset.tone = tone;
  return node;
}
