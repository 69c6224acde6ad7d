// Draws the model, an image's answer and its figures.

import { $, element, place } from "./dom.js";
import { count, percent, rank, verdict } from "./words.js";

const FEW_CLASSES = 20; // Their list starts open.

const welcome = { headline: $("headline").textContent, explanation: $("explanation").textContent };

export function showModel({ info, counts, highest_score: highest, caveats }) {
  const { width, height, channels } = info.input;
  const input = `${width}×${height}, ${channels === 1 ? "grey" : "colour"}`;
  const task = info.promises.good ? "inspection" : `${count(info.classes.length)} classes`;
  $("model").textContent = `${info.model} · ${task} · ${info.device}`;
  $("among").textContent = info.promises.good ? "Among good parts" : "Among familiar images";
  $("foreign-zone").textContent = info.promises.good ? "unlike them" : "foreign";
  $("known").hidden = info.classes.length === 1;
  $("seen-caption").textContent = `As the model saw it\n${input}`;
  $("members").textContent =
    `The ticks are the model’s ${info.members.length} members, and the bar is their weighted mean.`;
  $("known-summary").textContent = `The ${count(info.classes.length)} classes that it knows`;
  $("class-names").replaceChildren(
    ...info.classes.map((name) => element("li", {}, element("bdi", {}, name))),
  );
  $("known").open = info.classes.length <= FEW_CLASSES;
  $("caveats").replaceChildren(...caveats.map((text) => element("li", {}, text)));

  const tallest = Math.max(...counts);
  $("histogram").replaceChildren(...counts.map((n) => place(element("i"), n / tallest)));
  place($("foreign-zone"), info.promises.ood_rate.threshold / highest);
}

/** `original` is the same image without the sliders. */
export function showInspection(name, inspection, original, overview) {
  const { answer } = inspection;
  const before = inspection === original ? null : original.answer;
  showWords({ ...verdict(answer, overview.info.promises), name }, true);
  $("seen").src = inspection.seen;
  for (const id of ["probabilities", "total"]) $(id).closest("section").hidden = !answer.probabilities;
  if (answer.probabilities) {
    showProbabilities(inspection, overview.info.members);
    showDoubt(answer, before, overview.info.classes.length);
  }
  showFamiliarity(answer, before, overview);
}

export function showFailure(name, { passing, message }) {
  const badge = passing ? "Not answered" : "Refused";
  showWords({ tone: "failed", badge, headline: name, explanation: message }, false);
  $("again").hidden = !passing;
}

export function showWaiting(name) {
  showWords({ tone: "waiting", badge: "Looking…", headline: name, explanation: "" }, false);
}

export function showWelcome() {
  showWords(welcome, false);
}

function showWords({ tone, badge = "", name = "", headline, explanation }, answered) {
  if (tone) $("result").dataset.tone = tone;
  else delete $("result").dataset.tone;
  for (const [id, text] of Object.entries({ badge, "file-name": name, headline, explanation })) {
    if ($(id).textContent !== text) $(id).textContent = text; // Or it would be read out again.
  }
  $("subject").hidden = !badge;
  $("again").hidden = $("why").hidden = true;
  for (const id of ["picture", "sliders", "figures"]) $(id).hidden = !answered;
}

function showProbabilities({ answer, spread }, members) {
  const tick = (share, member) => {
    const title = `${members[member]}: ${percent(share)}`;
    return place(element("i", { className: "tick", title }), share);
  };
  const rows = answer.probabilities.map(({ label, probability }, row) => {
    const [low, high] = [Math.min(...spread[row]), Math.max(...spread[row])].map(percent);
    const bar = place(element("span", { className: "bar" }), probability);
    const track = { className: "track", role: "img", ariaLabel: `members: ${low} to ${high}` };
    return element(
      "li",
      {},
      element("bdi", { title: label }, label),
      element("span", track, bar, ...spread[row].map(tick)),
      element("span", { className: "number" }, percent(probability)),
    );
  });
  $("probabilities").replaceChildren(...rows);
}

function showDoubt({ uncertainty }, before, classes) {
  const blindGuess = Math.log(classes);
  $("total").textContent = `${change(before?.uncertainty.total, uncertainty.total, 3)} nats`;
  for (const [id, nats] of [["entropy", uncertainty.mean_entropy], ["kl", uncertainty.mean_kl]]) {
    $(id).textContent = Math.max(0, nats).toFixed(3);
    place($(`${id}-bar`), nats / blindGuess);
  }
}

function showFamiliarity(answer, before, { info, highest_score: highest }) {
  $("score").textContent = `score ${change(before?.ood_score, answer.ood_score, 1)}`;
  $("rank").textContent = rank(answer, info.calibration_images);
  place($("marker"), answer.ood_score / highest);
  $("origin").hidden = !before;
  if (before) place($("origin"), before.ood_score / highest);
}

function change(from, to, digits) {
  return [from, to].filter(Number.isFinite).map((value) => value.toFixed(digits)).join(" → ");
}
