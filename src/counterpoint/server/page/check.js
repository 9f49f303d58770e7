// Lists an answer's sentences with their support, and marks those that the documents do not support.

import { sourceItem } from "./citations.js";
import { element } from "./elements.js";

function sentenceItem({ text, supported, support, sources, is_claim }) {
  const verdict = is_claim ? `${supported ? "Supported" : "Unsupported"} (${Math.floor(100 * support)}%)` : "Not a claim";
  const details = [element("li", {}, verdict), ...sources.slice(0, 1).map(sourceItem)];
  return element("li", {}, element(supported ? "span" : "mark", { dir: "auto" }, text), element("ul", { className: "quiet" }, ...details));
}

export function checkList({ sentences, notes, error }) {
  if (error) return element("p", { className: "error" }, `The answer could not be checked. ${error}`);
  const list = element("ol", { className: "citations", ariaLabel: "How far each sentence is supported" }, ...sentences.map(sentenceItem));
  return element("div", { className: "check" }, list, ...notes.map((note) => element("p", { className: "quiet" }, note)));
}
