// Keeps what the page shows in step with what the person asks for, one request at a time.

import { onFiles } from "./arrivals.js";
import { $ } from "./dom.js";
import { showExplanation } from "./explanation.js";
import { Gallery } from "./gallery.js";
import { offerModels, servicePath } from "./models.js";
import { Pad, readsDigits } from "./pad.js";
import { Problem, Service } from "./service.js";
import { showFailure, showInspection, showModel, showWaiting, showWelcome } from "./view.js";

const service = new Service();
const gallery = new Gallery($("images"), () => $("sliders").reset());
const pad = new Pad($("pad"), takeDrawing);

let overview = null;
let drawing = null; // The entry that the pad is working on.
let stale = false; // The selected image, or a slider, has changed since it was shown.
let working = false;

/** A slider that moves during a request costs one more request, and not one for each step. */
async function catchUp() {
  if (working) return;
  working = document.body.ariaBusy = true;
  try {
    for (let step; (step = nextStep()); ) await step();
    $("problem").hidden = true;
  } catch (error) {
    showProblem(error);
  } finally {
    working = document.body.ariaBusy = false;
  }
}

function nextStep() {
  const unanswered = (entry) => entry && !entry.original && !entry.problem;
  if (!overview) return loadModel;
  if (unanswered(gallery.selected)) return () => inspect(gallery.selected);
  if (stale) return showSelected;
  const entry = gallery.entries.find(unanswered);
  return entry && (() => inspect(entry));
}

/** Also after the service has changed its model, whose answers are then asked for again. */
async function loadModel() {
  if (!offerModels(await service.ask("page/models"), "")) await new Promise(() => {}); // The page is leaving.
  overview = await service.overview();
  showModel(overview);
  $("explain").checked ||= Boolean(overview.info.promises.good); // It shows where.
  pad.suit(overview.info.input);
  $("drawing").hidden = !readsDigits(overview.info);
  $("workbench").hidden = false;
  $("unlock").hidden = true;
  for (const entry of gallery.entries) entry.original = entry.problem = null;
}

async function inspect(entry) {
  const { file } = entry;
  if (entry === gallery.selected && entry !== drawing) showWaiting(entry.name);
  let outcome;
  try {
    outcome = { original: await service.inspect(await file) };
  } catch (problem) {
    if (!(problem instanceof Problem) || problem.status === 401) throw problem;
    outcome = { problem };
  }
  $("unlock").hidden ||= Boolean(outcome.original);
  if (file !== entry.file) return; // The drawing has gained a stroke.
  gallery.update(Object.assign(entry, outcome), overview.info.promises);
  stale ||= entry === gallery.selected;
  if (entry.original) await noticeNewModel(entry.original);
}

async function showSelected() {
  stale = false;
  const entry = gallery.selected;
  if (!entry) return showWelcome();
  const { name, original, problem } = entry;
  if (problem) return showFailure(name, problem);
  const distortion = { rotation: $("rotation").valueAsNumber, noise: $("noise").value / 100 };
  const distorted = distortion.rotation || distortion.noise;
  const explain = $("explain").checked;
  const asked = (distorted || explain) && (await service.distort(original.seen, distortion, explain));
  const inspection = distorted ? asked : original;
  if (entry === gallery.selected) {
    showInspection(name, inspection, original, overview);
    if (explain) showExplanation($("why"), asked.answer.explanation);
  }
  await noticeNewModel(inspection);
}

/** Replicas may differ during a rollout, so each model is looked up only once. */
const modelsMet = new Set();
async function noticeNewModel({ answer }) {
  modelsMet.add(overview.info.model);
  if (modelsMet.has(answer.model)) return;
  await loadModel();
  modelsMet.add(answer.model);
}

function showProblem(error) {
  const locked = error.status === 401;
  $("unlock").hidden = !locked;
  $("problem").hidden = locked;
  $("problem-text").textContent = error.message;
  $("wrong-key").hidden = !$("key").value;
  if (locked) {
    $("key").focus();
    $("key").select();
  }
}

function takeDrawing() {
  if (!drawing) gallery.add([(drawing = { name: "Your drawing" })]);
  Object.assign(drawing, { file: pad.toFile(), original: null, problem: null });
  gallery.select(drawing);
}

function refresh() {
  for (const [id, unit] of [["rotation", "°"], ["noise", "%"]]) {
    $(`${id}-value`).textContent = $(id).ariaValueText = $(id).value + unit;
  }
  if (gallery.selected?.problem?.passing) gallery.selected.problem = null;
  stale = true;
  catchUp();
}

$("api").href = `${servicePath}docs`;
onFiles((files) => {
  const entries = files.map((file) => ({ name: file.name, file }));
  gallery.add(entries);
  gallery.select(entries[0]);
});
$("clear").onclick = () => {
  pad.clear();
  drawing = null;
  gallery.select(null);
  showWelcome(); // At once, though a request may be under way.
};
$("sliders").oninput = $("retry").onclick = $("again").onclick = refresh;
$("sliders").onreset = (event) => {
  event.preventDefault(); // The browser would reset them only after this handler.
  $("rotation").value = $("noise").value = 0;
  refresh();
};
// A key counts once it is typed: the next click may be on “Choose images”, and not on “Unlock”.
$("key").oninput = () => service.useKey($("key").value);
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  service.useKey($("key").value);
  $("unlock").hidden = true;
  refresh();
};
refresh();
