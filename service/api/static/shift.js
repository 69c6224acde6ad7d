// The shift report, as `demur decisions --report` writes it.

import { $, element } from "./dom.js";
import { perform, post, reveal } from "./requests.js";

const SHIFT = 8 * 3600 * 1000; // Milliseconds.

const asLocal = (time) => new Date(time - 60_000 * new Date(time).getTimezoneOffset()).toISOString().slice(0, 16);

export async function openShift() {
  $("from").value ||= asLocal(Date.now() - SHIFT);
  const query = { since: new Date($("from").value).toISOString(), good: $("good").value };
  if ($("to").value) query.until = new Date($("to").value).toISOString();
  const { html, classes } = await post("review/report", query);
  $("good").replaceChildren(element("option", { value: "" }, "Any"), ...classes.map((name) => element("option", { value: name }, name)));
  $("good").value = query.good;
  $("passing").hidden = !classes.length;
  URL.revokeObjectURL($("sheet").src);
  $("sheet").src = $("save").href = URL.createObjectURL(new Blob([html], { type: "text/html" }));
  reveal("shift", "report");
}

$("print").onclick = () => $("sheet").contentWindow.print();
$("period").onsubmit = (event) => {
  event.preventDefault();
  perform(openShift);
};
