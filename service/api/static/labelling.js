// One image at a time: the next of a queue, or one whose label is to be corrected.

import { choiceButtons, giveKeys, offered } from "./choices.js";
import { $, element } from "./dom.js";
import { showExplanation } from "./explanation.js";
import { isBusy, perform, post, reveal } from "./requests.js";

// In milliseconds. The second half of a double tap must not label the next image.
const DOUBLE_TAP = 500;
const GLANCE = 150;

const ZOOMS = [1, 2.5, 6];
const REASONS = {
  ood: "it looks foreign",
  low_confidence: "the model is unsure",
  possible_miss: "it may be a class that must not be missed",
  possible_escape: "it may be another class in disguise",
  class_needs_review: "its class is always reviewed",
};

const reviewer = (sessionStorage.reviewer ??= crypto.getRandomValues(new Uint32Array(2)).join("-"));
const judged = []; // For undo, the latest last.

let queue = null;
let view = null;
let afterCorrection = null; // Where a correction returns to, with its receipt.
let searchesAhead = false; // The search was opened for the image that is on its way.
let leaving = false; // The image that is up has been given a verdict.
let zoom = 0;
let active = -1; // The choice that Enter takes.

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const say = (...parts) => $("last").replaceChildren(...parts);

export const verdictName = ({ state, label }) => (state === "labelled" ? label : `(${state})`);

const asFeedback = ({ state, label }) =>
  ({ labelled: { label, new_class: true }, foreign: { foreign: true }, skipped: { skip: true } })[state] ?? { undo: true };

export function openQueue(wanted) {
  return load(wanted, {}, null);
}

export async function correct(item, done) {
  say();
  await load(item.queue, { capture_id: item.capture_id }, done);
  await pause(DOUBLE_TAP);
}

async function load(wanted, which, done) {
  const next = await post("review/next", { queue: wanted, reviewer, ...which });
  $("photo").hidden = !next.item?.image;
  if (next.item?.image) await Object.assign($("photo"), { src: next.item.image }).decode();
  [queue, view, afterCorrection] = [wanted, next, done];
  giveKeys(view.classes, view.added);
  reveal("review", done ? "labels" : queue);
  show();
  if (view.good && view.item?.answer) explain(false);
  return view;
}

/** Null if a colleague has given another verdict meanwhile, which then stands. */
async function send({ capture_id, revision }, verdict) {
  try {
    return await post("feedback", {}, { capture_id, replaces: revision, ...verdict });
  } catch (problem) {
    if (![404, 409].includes(problem.status)) throw problem;
    say(element("strong", {}, "Not saved. "), element("bdi", {}, problem.message));
    return null;
  }
}

function judge(verdict) {
  const { item } = view;
  if (!item) return;
  if (isBusy()) return sayTooSoon();
  let attempts = 0;
  perform(async () => {
    const tapped = pause(DOUBLE_TAP);
    say();
    leaving = true;
    const mayBeOurs = attempts++ > 0; // An earlier attempt may have been stored, and its reply lost.
    const receipt = await send(item, verdict);
    if (receipt) {
      if ((receipt.changed || mayBeOurs) && receipt.revision !== item.revision) judged.push({ before: { ...item }, receipt });
      Object.assign(item, { state: receipt.state, label: receipt.label, revision: receipt.revision });
      $("last").prepend("Saved: ", element("bdi", {}, verdictName(receipt)));
      giveKeys(view.classes, view.added, receipt.label);
    }
    if (!afterCorrection) await openQueue(queue);
    else if (receipt) await afterCorrection(receipt);
    else await load(queue, { capture_id: item.capture_id }, afterCorrection);
    await Promise.all([tapped, pause(GLANCE)]);
  });
}

function sayTooSoon() {
  if (!$("last").querySelector("em")) $("last").append(element("em", {}, " A second verdict came too soon, and was not taken."));
}

function undo() {
  const entry = judged.at(-1);
  if (!entry) return;
  const { before, receipt } = entry;
  const again = () => load(before.queue, { capture_id: before.capture_id }, null);
  perform(async () => {
    const tapped = pause(DOUBLE_TAP);
    await again(); // First, so that nobody else is handed it.
    const undone = await send(receipt, asFeedback(before));
    if (judged.at(-1) === entry) judged.pop();
    const earlier = judged.findLast((each) => each.receipt.capture_id === before.capture_id);
    if (undone && earlier?.receipt.revision === before.revision) earlier.receipt = undone;
    if (undone) say("Undone. This is that image again.");
    await (undone ? again() : openQueue(queue));
    await tapped;
  });
}

/** It runs beside the steps, so that no verdict waits for it. An inspection gets its boxes unasked. */
async function explain(inWords) {
  const { item } = view;
  if (inWords) showWhy("Working it out. You need not wait for it.");
  try {
    const { explanation, image } = await (item.why ??= post("review/explain", { capture_id: item.capture_id }));
    if (view.item !== item) return;
    if (image) $("photo").src = image;
    if (inWords) showExplanation($("why"), explanation);
  } catch (problem) {
    delete item.why;
    if (inWords && view.item === item) showWhy(problem.message);
  }
  if (inWords && view.item === item) $("why").scrollIntoView({ block: "nearest" });
}

function showWhy(text) {
  $("why").replaceChildren(element("p", { className: "note" }, text));
  $("why").hidden = false;
}

function show() {
  const { item, counts } = view;
  const { waiting, labelled, foreign, skipped } = counts[queue];
  $("review").dataset.captureId = item?.capture_id ?? "";
  for (const name of ["audit", "deferred"]) $(name).firstElementChild.textContent = counts[name].waiting.toLocaleString();
  $("counts").textContent =
    `${waiting} left · ${labelled} labelled · ${foreign} foreign · ${skipped} skipped`;
  $("empty").hidden = Boolean(item?.image);
  $("empty").textContent = item
    ? "This file cannot be shown. Skip it."
    : `${waiting ? `The last ${waiting} are with other reviewers.` : "Nothing is left here."} Enter looks again.`;
  $("about").replaceChildren(...(item ? about(item) : []));
  for (const id of ["foreign", "skip", "zoom", "search"]) $(id).disabled = !item;
  $("undo").disabled = !judged.length;
  $("explain").hidden = !item?.answer;
  $("why").hidden = true;
  if (!searchesAhead) {
    $("search").value = "";
    $("frame").focus({ preventScroll: true });
  }
  searchesAhead = leaving = false;
  setZoom(0);
  showChoices();
}

function about(item) {
  if (item.state !== "waiting") return ["Its verdict is now ", element("bdi", {}, verdictName(item)), ". Yours replaces that."];
  if (!item.answer) return ["Drawn at random to measure the error, so the model’s answer is hidden. Skip only what nobody could tell."];
  if (view.good) return ["Deferred because it may be defective. Any box shows where."];
  const reasons = item.answer.reasons.map((name) => REASONS[name] ?? name);
  return [`Deferred because ${reasons.join(", and ")}. Enter takes the marked class.`];
}

function showChoices() {
  const { item, classes } = view;
  const query = $("search").value.trim();
  const suggestions = new Map(item?.answer?.probabilities?.map((p) => [p.label, p.probability]));
  const names = item ? offered(classes, suggestions, query) : [];
  const buttons = choiceButtons(names, suggestions, !query, (label) => judge({ label }));
  $("more").textContent = names.length > buttons.length ? `${names.length - buttons.length} more: search for them.` : "";
  if (query && !classes.some((name) => name.toLowerCase() === query.toLowerCase())) {
    const instead = names.length ? ` There is already “${names[0]}”.` : "";
    const onclick = () => confirm(`Add “${query}” as a new class?${instead}`) && judge({ label: query, new_class: true });
    buttons.push(element("button", { type: "button", onclick }, element("bdi", {}, `New class “${query}”…`)));
  }
  $("choices").replaceChildren(...buttons.map((button) => element("li", {}, button)));
  // A habit of pressing Enter must not teach a suspect part as good, or overrule a verdict.
  const isSafe = item?.answer?.label !== view.good && item?.state === "waiting";
  activate(query ? Math.min(0, names.length - 1) : isSafe ? names.indexOf(item.answer?.label) : -1);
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

function openSearch() {
  searchesAhead = leaving;
  $("search").focus();
}

/** True if the key was one of this view's own. */
export function onLabellingKey({ key, target, repeat }) {
  const searching = target === $("search");
  const move = { ArrowDown: 1, ArrowUp: -1 }[key];
  if (move && (searching || !zoom)) activate(Math.max(0, Math.min(choices().length - 1, active + move)));
  else if (key === "Enter" && target.tagName !== "BUTTON") repeat || (view.item ? choices()[active] : $(queue))?.click();
  else if (key === "Escape") show();
  else if (key === "/" && !searching) openSearch();
  else return false;
  return true;
}

$("search").oninput = showChoices;
$("foreign").onclick = () => judge({ foreign: true });
$("skip").onclick = () => judge({ skip: true });
$("undo").onclick = undo;
$("zoom").onclick = () => setZoom(zoom + 1);
$("photo").onclick = ({ offsetX, offsetY, target }) =>
  setZoom(zoom + 1, offsetX / target.clientWidth, offsetY / target.clientHeight);
$("explain").onclick = () => explain(true);
