// The three ways for files to reach the page: picked, dropped and pasted.

import { $ } from "./dom.js";

export function onFiles(take) {
  const offer = (files) => files.length && take([...files]);
  const highlight = (on) => document.body.classList.toggle("dragging", on);

  $("choose").onclick = () => $("files").click();
  $("files").onchange = ({ target }) => {
    offer(target.files);
    target.value = ""; // So that the same file can be picked again.
  };
  document.addEventListener("paste", (event) => offer(event.clipboardData.files));
  document.addEventListener("dragover", (event) => {
    event.preventDefault();
    highlight(event.dataTransfer.types.includes("Files"));
  });
  document.addEventListener("dragleave", () => highlight(false));
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    highlight(false);
    offer(event.dataTransfer.files);
  });
}
