// The labels given so far: find one, correct it, or undo a class that was added by mistake.

import { $, element } from "./dom.js";
import { verdictName } from "./labelling.js";
import { isBusy, perform, post, reveal } from "./requests.js";

const AT_ONCE = 2; // Thumbnails. More would only queue before the next image to label.

let correct = null;
let thumbnails = []; // Those that are still to be fetched.

const when = (seconds) => new Date(1000 * seconds).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
const midnight = (day, later) => new Date(`${day}T00:00`).setHours(24 * later) / 1000;
const chosen = () => JSON.parse($("verdict").value || "{}");

export async function openLabels(onCorrect = correct) {
  correct = onCorrect;
  await load(0);
  reveal("gallery", "labels");
}

async function load(offset) {
  const query = { ...chosen(), disputed: $("disputed").checked, offset };
  if ($("since").value) query.since = midnight($("since").value, 0);
  if ($("until").value) query.until = midnight($("until").value, 1);
  const page = await post("review/labels", query);
  if (!offset) {
    thumbnails = [];
    $("tiles").replaceChildren();
    showFilters(page);
  }
  $("tiles").append(...page.items.map(tile));
  $("older").hidden = !page.more;
  $("gallery-note").textContent = $("tiles").children.length
    ? "The latest labels come first. Choose one to correct it."
    : "No label matches.";
  for (let i = 0; i < AT_ONCE; i++) fetchThumbnails(thumbnails);
}

function showFilters(page) {
  const before = $("verdict").value;
  const verdicts = [...page.classes.map((label) => ({ state: "labelled", label })), { state: "foreign" }, { state: "skipped" }];
  const options = verdicts.map((each) => element("option", { value: JSON.stringify(each) }, verdictName(each)));
  $("verdict").replaceChildren(element("option", { value: "" }, "Any"), ...options);
  $("verdict").value = options.some(({ value }) => value === before) ? before : "";
  $("class-names").replaceChildren(...page.classes.map((value) => element("option", { value })));
  $("merge").hidden = !page.added.includes(chosen().label);
}

function tile(item) {
  const image = element("img", { alt: "" });
  const name = element("bdi", {}, verdictName(item));
  const details = [`${item.queue}, ${when(item.revision)}`, ...(item.answer ? [`model: ${item.answer.label}`] : [])];
  const done = (receipt) => {
    name.textContent = verdictName(receipt);
    reveal("gallery", "labels");
    button.focus();
  };
  const onclick = () => perform(() => correct(item, done));
  const notes = details.map((text) => element("bdi", { className: "note" }, text));
  const button = element("button", { type: "button", onclick }, image, name, ...notes);
  button.dataset.captureId = item.capture_id;
  thumbnails.push([image, item.capture_id]);
  return element("li", {}, button);
}

async function fetchThumbnails(wanted) {
  while (wanted === thumbnails && wanted.length) {
    const [image, capture_id] = wanted.shift();
    const item = await post("review/thumbnail", { capture_id }).catch(() => null);
    Object.assign(image, item?.image ? { src: item.image } : { alt: "No picture" });
  }
}

function merge(into) {
  const { label } = chosen();
  if (!confirm(`Give every image of “${label}” the verdict “${into ?? "foreign"}”?`)) return;
  perform(async () => {
    const { changed } = await post("review/merge", {}, { label, into });
    $("verdict").value = $("into").value = "";
    await load(0);
    $("gallery-note").textContent = `Changed ${changed} of the labels.`;
  });
}

$("filters").onchange = function reload() {
  if (isBusy()) setTimeout(reload, 50); // Or the tiles would belie the filters.
  else perform(() => load(0));
};
$("older").onclick = () => perform(() => load($("tiles").children.length));
$("merge-foreign").onclick = () => merge(null);
$("merge").onsubmit = (event) => {
  event.preventDefault();
  merge($("into").value);
};
