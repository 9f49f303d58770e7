// Lists the sources that each sentence of an answer depends on.

import { element } from "./tokens.js";

const QUOTED_CHARACTERS = 160;

export function sourceItem({ document, text, dependence }) {
  const characters = [...text];
  const quoted = characters.slice(0, QUOTED_CHARACTERS).join("") + (characters[QUOTED_CHARACTERS] ? "…" : "");
  const strength = dependence === null ? "" : ` (${dependence.toFixed(1)} nats)`;
  return element("li", {}, `Document ${document + 1}${strength}: `, element("q", { dir: "auto" }, quoted));
}

export function citationList(citations) {
  const items = citations.map(({ text, sources, uses_context, evidence }) => {
    const none = uses_context ? "The documents together, but no single source." : "It depends on no source.";
    const lines = sources.length ? sources.map(sourceItem) : [element("li", {}, none)];
    if (!sources.length) lines.push(...evidence.map(sourceItem));
    return element("li", {}, element("span", { dir: "auto" }, text), element("ul", { className: "quiet" }, ...lines));
  });
  return element("ol", { className: "citations", ariaLabel: "What each sentence depends on" }, ...items);
}
