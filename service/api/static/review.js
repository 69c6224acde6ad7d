// The review page: its key, its tabs and its keyboard.

import { $ } from "./dom.js";
import { correct, onLabellingKey, openQueue } from "./labelling.js";
import { openLabels } from "./labels.js";
import { offerModels } from "./models.js";
import { openPromises, showWarnings } from "./promises.js";
import { keyName, perform, post, useKey } from "./requests.js";
import { openShift } from "./shift.js";

const WARNINGS_EVERY = 3000; // Milliseconds.

const TABS = {
  audit: () => openQueue("audit"),
  deferred: () => openQueue("deferred"),
  labels: () => openLabels(correct),
  promises: openPromises,
  report: openShift,
};

function signIn(key) {
  useKey(key);
  perform(async () => {
    const { models, records } = await post("review/service");
    if (!offerModels(models, "review")) return;
    $("report").hidden = !records;
    await showWarnings();
    $("tabs").hidden = false; // The promises can be seen even while the label store is down.
    const { item, counts } = await openQueue("audit");
    if (!item && counts.deferred.waiting) await openQueue("deferred");
  });
}

async function watch() {
  if (sessionStorage[keyName] && !document.hidden) await showWarnings().catch(() => {}); // The next step reports it.
  setTimeout(watch, WARNINGS_EVERY);
}

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || event.target === $("key")) return;
  if (!$("review").hidden && onLabellingKey(event)) return event.preventDefault();
  if (event.target.matches("input:not([type=checkbox]), select")) return;
  const matches = (button) => button.ariaKeyShortcuts === event.key.toLowerCase() && button.checkVisibility();
  const button = [...document.querySelectorAll("button")].find(matches);
  if (!button) return;
  if (!event.repeat) button.click();
  event.preventDefault();
};
for (const [name, open] of Object.entries(TABS)) $(name).onclick = () => perform(open);
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  signIn($("key").value);
};
if (sessionStorage[keyName]) {
  $("unlock").hidden = true;
  signIn(sessionStorage[keyName]);
}
setTimeout(watch, WARNINGS_EVERY);
