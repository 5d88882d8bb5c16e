// The files that go with the next question: chosen, pasted or dropped.

import { byId, make } from "./dom.js";

const THUMBNAIL_HEIGHT = 40;
/** The attached files, by the button that removes each. */
const files = new Map();

/** Makes a file's label. Its thumbnail is drawn, since the page's policy blocks data URLs. */
function label(tag, file) {
  const element = make(tag, "file", file.name);
  const draw = (bitmap) => {
    const canvas = Object.assign(make("canvas", ""), { width: bitmap.width, height: bitmap.height });
    canvas.getContext("2d").drawImage(bitmap, 0, 0);
    element.prepend(canvas);
  };
  createImageBitmap(file, { resizeHeight: THUMBNAIL_HEIGHT, resizeQuality: "high" }).then(draw, () => {});
  return element;
}

export function addFiles(more) {
  for (const file of more) {
    const button = Object.assign(label("button", file), { title: "Remove" });
    button.addEventListener("click", () => files.delete(button) && button.remove());
    files.set(button, file);
    byId("attached").append(button);
  }
}

/** Encodes a file for a message. The server tells an image from a PDF by its content. */
export function contentPart(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "file", file: { filename: file.name, file_data: reader.result } });
    reader.onerror = () => reject(new Error(`cannot read ${file.name}`));
    reader.readAsDataURL(file);
  });
}

/** Takes the attached files, and returns them with a label for each. */
export function takeFiles() {
  const taken = [...files.values()];
  files.clear();
  byId("attached").replaceChildren();
  return [taken, taken.map((file) => label("span", file))];
}

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  addFiles(target.files);
  target.value = "";
});
byId("question").addEventListener("paste", (event) => addFiles(event.clipboardData.files));
byId("chat").addEventListener("dragover", (event) => event.preventDefault());
byId("chat").addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  addFiles(event.dataTransfer.files);
});
