// What every view of the review page shares: its requests, one step at a time, and their failures.

import { $ } from "./dom.js";
import { servicePath } from "./models.js";
import { Service } from "./service.js";

const service = new Service();

/** The key outlasts a reload, and not the tab. */
export const keyName = `review key ${servicePath}`;

export function useKey(key) {
  service.useKey((sessionStorage[keyName] = key));
}

export const post = (url, query = {}, body = undefined) =>
  service.ask(`${url}?${new URLSearchParams(query)}`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
  });

export const isBusy = () => document.body.ariaBusy === "true";

/** Every step is safe to repeat, which "Try again" does. Input is ignored until it is over. */
export async function perform(step) {
  if (isBusy()) return;
  document.body.ariaBusy = true;
  try {
    await step();
    $("problem").hidden = $("unlock").hidden = true;
  } catch (problem) {
    const locked = problem.status === 401;
    if (locked) sessionStorage.removeItem(keyName);
    $("unlock").hidden = $("wrong-key").hidden = !locked;
    $("problem").hidden = locked;
    $("problem-text").textContent = problem.message;
    $("retry").onclick = () => perform(step);
    locked ? $("key").select() : $("retry").focus();
  } finally {
    document.body.ariaBusy = false;
  }
}

/** Shows one of the page's views, and marks its tab. */
export function reveal(view, tab) {
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== view;
  for (const button of $("tabs").children) button.ariaPressed = button.id === tab;
  $("tabs").hidden = false;
}
