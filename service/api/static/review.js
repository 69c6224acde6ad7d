// The review page: one image at a time. Keys are ignored until the image that they would label is up.

import { choiceButtons, offered } from "./choices.js";
import { $, element } from "./dom.js";
import { showExplanation } from "./explanation.js";
import { Service } from "./service.js";

const ZOOMS = [1, 2.5, 6];
const REASONS = {
  ood: "it looks foreign",
  low_confidence: "the model is unsure",
  possible_miss: "it may be a class that must not be missed",
  possible_escape: "it may be another class in disguise",
  class_needs_review: "its class is always reviewed",
};

const service = new Service();
const reviewer = (sessionStorage.reviewer ??= crypto.getRandomValues(new Uint32Array(2)).join("-"));
const judged = []; // For undo, the latest last.

let queue = null;
let view = null;
let zoom = 0;
let active = -1; // The choice that Enter takes.

const post = (url, query, body) =>
  service.ask(`${url}?${new URLSearchParams(query)}`, { method: "POST", body: JSON.stringify(body) });

/** Every step is safe to repeat, which "Try again" does. */
async function perform(step) {
  if (document.body.ariaBusy === "true") return;
  document.body.ariaBusy = true;
  try {
    await step();
    $("problem").hidden = $("unlock").hidden = true;
  } catch (problem) {
    const locked = problem.status === 401;
    $("unlock").hidden = $("wrong-key").hidden = !locked;
    $("problem").hidden = locked;
    $("problem-text").textContent = problem.message;
    $("retry").onclick = () => perform(step);
    locked ? $("key").select() : $("retry").focus();
  } finally {
    document.body.ariaBusy = false;
  }
}

async function load(wanted, again = {}) {
  const next = await post("review/next", { queue: wanted, reviewer, ...again });
  $("photo").hidden = !next.item?.image;
  if (next.item?.image) await Object.assign($("photo"), { src: next.item.image }).decode();
  [queue, view] = [wanted, next];
  show();
}

function judge(verdict, words) {
  const { item } = view;
  if (!item) return;
  const entry = { capture_id: item.capture_id, queue, label: verdict.label };
  perform(async () => {
    await post("feedback", {}, { capture_id: item.capture_id, ...verdict });
    if (judged.at(-1)?.capture_id === item.capture_id) judged.pop();
    judged.push(entry);
    $("last").replaceChildren("Saved: ", element("bdi", {}, words));
    await load(entry.queue);
  });
}

function undo() {
  const entry = judged.at(-1);
  if (!entry) return;
  const { capture_id } = entry;
  perform(async () => {
    await load(entry.queue, { capture_id }); // First, so that nobody else is handed it.
    await post("feedback", {}, { capture_id, undo: true });
    if (judged.at(-1) === entry) judged.pop();
    $("last").textContent = "Undone. This is that image again.";
    await load(entry.queue, { capture_id });
  });
}

function show() {
  const { item, counts } = view;
  const { waiting, labelled, foreign, skipped } = counts[queue];
  $("review").hidden = $("queues").hidden = false;
  $("review").dataset.captureId = item?.capture_id ?? "";
  for (const name of ["audit", "deferred"]) {
    $(name).ariaPressed = name === queue;
    $(name).firstElementChild.textContent = counts[name].waiting.toLocaleString();
  }
  $("counts").textContent =
    `${waiting} left · ${labelled} labelled · ${foreign} foreign · ${skipped} skipped`;
  $("empty").hidden = Boolean(item?.image);
  $("empty").textContent = item
    ? "This file cannot be shown. Skip it."
    : `${waiting ? `The last ${waiting} are with other reviewers.` : "Nothing is left here."} Enter looks again.`;
  $("about").textContent = !item ? "" : item.answer
    ? `Deferred because ${why(item.answer)}`
    : "Drawn at random to measure the error, so the model’s answer is hidden. Skip only what nobody could tell.";
  for (const id of ["foreign", "skip", "zoom", "search"]) $(id).disabled = !item;
  $("undo").disabled = !judged.length;
  $("explain").hidden = !item?.answer;
  $("why").hidden = true;
  $("search").value = "";
  setZoom(0);
  showChoices();
  $("frame").focus({ preventScroll: true });
}

function why({ reasons }) {
  if (view.good) return "it may be defective. Any box shows where.";
  return `${reasons.map((name) => REASONS[name] ?? name).join(", and ")}. Enter takes the marked class.`;
}

function showChoices() {
  const { item, classes } = view;
  const query = $("search").value.trim();
  const suggestions = new Map(item?.answer?.probabilities?.map((p) => [p.label, p.probability]));
  const recent = judged.slice(-50).map(({ label }) => label).sort();
  const names = item ? offered(classes, suggestions, recent, query) : [];
  const buttons = choiceButtons(names, suggestions, !query, (label) => judge({ label }, label));
  $("more").textContent = names.length > buttons.length ? `${names.length - buttons.length} more: search for them.` : "";
  if (query && !classes.some((name) => name.toLowerCase() === query.toLowerCase())) {
    const onclick = () =>
      confirm(`Add “${query}” as a new class?`) && judge({ label: query, new_class: true }, query);
    buttons.push(element("button", { type: "button", onclick }, element("bdi", {}, `New class “${query}”…`)));
  }
  $("choices").replaceChildren(...buttons.map((button) => element("li", {}, button)));
  // A suspect part must not be taught as good by a habit of pressing Enter.
  const suggested = item?.answer?.label === view.good ? -1 : names.indexOf(item?.answer?.label);
  activate(query ? Math.min(0, names.length - 1) : suggested);
}

const choices = () => [...$("choices").querySelectorAll("button")];

function activate(position) {
  active = position;
  choices().forEach((button, at) => button.classList.toggle("active", at === active));
}

/** The point at the shares `x` and `y` of the picture comes to the middle. */
function setZoom(step, x = 0.5, y = 0.5) {
  const frame = $("frame");
  zoom = step % ZOOMS.length;
  frame.style.setProperty("--zoom", ZOOMS[zoom]);
  frame.scrollLeft = x * frame.scrollWidth - frame.clientWidth / 2;
  frame.scrollTop = y * frame.scrollHeight - frame.clientHeight / 2;
}

function onKey(event) {
  const { key, target } = event;
  const searching = target === $("search");
  const move = { ArrowDown: 1, ArrowUp: -1 }[key];
  if (!view || target === $("key") || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (move && (searching || !zoom)) activate(Math.max(0, Math.min(choices().length - 1, active + move)));
  else if (key === "Enter" && target.tagName !== "BUTTON") event.repeat || (view.item ? choices()[active] : $(queue))?.click();
  else if (key === "Escape") show();
  else if (searching) return;
  else if (key === "/") $("search").focus();
  else {
    const matches = (button) => button.ariaKeyShortcuts === key.toLowerCase() && !button.hidden;
    const button = [...document.querySelectorAll("button")].find(matches);
    if (!button) return;
    if (!event.repeat) button.click();
  }
  event.preventDefault();
}

document.onkeydown = onKey;
$("search").oninput = showChoices;
$("foreign").onclick = () => judge({ foreign: true }, "foreign");
$("skip").onclick = () => judge({ skip: true }, "skipped");
$("undo").onclick = undo;
$("zoom").onclick = () => setZoom(zoom + 1);
$("photo").onclick = ({ offsetX, offsetY, target }) =>
  setZoom(zoom + 1, offsetX / target.clientWidth, offsetY / target.clientHeight);
$("explain").onclick = () =>
  perform(async () => {
    showExplanation($("why"), await post("review/explain", { capture_id: view.item.capture_id }));
    $("why").scrollIntoView({ block: "nearest" });
  });
for (const name of ["audit", "deferred"]) $(name).onclick = () => perform(() => load(name));
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  service.useKey($("key").value);
  perform(async () => {
    await load(queue ?? "audit");
    if (!view.item && view.counts.deferred.waiting) await load("deferred");
  });
};
