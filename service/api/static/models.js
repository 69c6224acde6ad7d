// The chooser of a model, where a service has several. Each has its own pages under models/NAME/.

import { $, element } from "./dom.js";

/** False if this page is no model's own, and is on its way to the first one's. */
export function offerModels(names, page) {
  if (!names.length) return true;
  const [, named] = location.pathname.match(/\/models\/([^/]+)\/[^/]*$/) ?? [];
  const address = (name) => `${named ? ".." : "models"}/${encodeURIComponent(name)}/${page}`;
  if (!named) {
    location.replace(address(names[0]));
    return false;
  }
  const current = decodeURIComponent(named);
  const options = [...new Set([...names, current])].map((name) => element("option", { value: name }, name));
  $("models").replaceChildren(...options);
  Object.assign($("models"), { value: current, hidden: false, onchange: () => location.assign(address($("models").value)) });
  return true;
}

/** Where the service's own routes begin, which is the same for all its models. */
export const servicePath = location.pathname.replace(/(models\/[^/]+\/)?[^/]*$/, "");
