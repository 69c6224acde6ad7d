// An answer in plain words.

const LISTED = 4;
const RIVAL = 0.1; // A runner-up this probable is named, even outside the prediction set.
const UNUSUAL = 0.05; // An `ood_p_value` below which the chart belies the word “familiar”.

export const count = (number) => number.toLocaleString("en");

/** Never rounds to a certainty that the model does not have. */
export function percent(share) {
  if (share > 0.999) return ">99.9%";
  if (share < 0.001) return "<0.1%";
  return `${(100 * share).toFixed(1)}%`;
}

export function verdict(answer, promises) {
  if (promises.good) return inspected(answer, promises.good);
  const label = quoted(answer.label);
  if (answer.ood) {
    return {
      tone: "foreign",
      badge: "Foreign: ask a person",
      headline: "This is unlike what the model knows",
      explanation: `Its best guess is ${label}, at ${percent(answer.confidence)}. ` +
        "On an image as strange as this, that number cannot be trusted.",
    };
  }
  if (answer.defer && answer.reasons.join() === "class_needs_review") {
    return {
      tone: "unsure",
      badge: "Always checked: ask a person",
      headline: `This looks like ${label}`,
      explanation: `The model is ${percent(answer.confidence)} sure. ${[...doubts(answer, promises)]}`,
    };
  }
  if (answer.defer) {
    const [rival, ...others] = alternatives(answer);
    return {
      tone: "unsure",
      badge: "Unsure: ask a person",
      headline: `Perhaps ${label}${rival === undefined ? "" : ` or ${quoted(rival)}`}`,
      explanation: [...doubts(answer, promises), candidates(others)].join(" "),
    };
  }
  const unusual = answer.ood_p_value < UNUSUAL;
  const look = unusual ? "is unusual, but not enough to count as foreign" : "looks familiar";
  return {
    tone: "sure",
    badge: "Accepted",
    headline: `This is ${label}`,
    explanation: `The model is ${percent(answer.confidence)} sure, and the image ${look}. ` +
      candidates(answer.prediction_set.slice(1)),
  };
}

function inspected({ label, confidence, ood, defer }, good) {
  if (!defer) {
    const explanation = "No place on it stands out from the good parts.";
    return { tone: "sure", badge: "Passes", headline: `This is ${quoted(good)}`, explanation };
  }
  const kind = label === good ? "" : `It may be ${quoted(label)}, at ${percent(confidence)}.`;
  return {
    tone: ood ? "foreign" : "unsure",
    badge: "Ask a person",
    headline: ood ? "This is unlike the good parts" : "A defect cannot be ruled out",
    explanation: kind || "The box shows where to look.",
  };
}

export function rank(answer, images) {
  const familiar = `${count(images)} calibration images`;
  if (answer.ood_p_value * (images + 1) < 1.5) return `Stranger than all ${familiar}.`;
  return `Stranger than ${percent(1 - answer.ood_p_value)} of the ${familiar}.`;
}

function* doubts(answer, promises) {
  if (answer.reasons.includes("low_confidence")) {
    const bar = promises.max_error.threshold;
    const needed = bar !== null && bar <= 1 ? `below the ${percent(bar)} needed` : "not enough";
    yield `The model is ${percent(answer.confidence)} sure, which is ${needed} to answer alone.`;
  }
  if (answer.reasons.includes("possible_miss")) {
    yield "A class that must not be missed is too likely to rule out.";
  }
  if (answer.reasons.includes("possible_escape")) {
    yield `The model is ${percent(answer.confidence)} sure, and this class needs more to pass.`;
  }
  if (answer.reasons.includes("class_needs_review")) {
    yield "Every answer of this class goes to a person.";
  }
}

function alternatives({ label, prediction_set: set, probabilities: [, second] }) {
  const others = set.filter((name) => name !== label);
  return others.length || !(second?.probability >= RIVAL) ? others : [second.label];
}

function candidates(labels) {
  const others = labels.slice(0, LISTED).map(quoted);
  if (labels.length > LISTED) others.push(`${count(labels.length - LISTED)} more`);
  if (!others.length) return "";
  return `It could also be ${new Intl.ListFormat("en", { type: "disjunction" }).format(others)}.`;
}

/** Isolated, so that a right-to-left name does not reorder the sentence around it. */
const quoted = (label) => `“\u2068${label}\u2069”`;
