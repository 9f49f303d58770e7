// Lists the sources that each sentence of an answer depends on.

import { element } from "./elements.js";

const QUOTED_CHARACTERS = 160;

// A long passage shows its start, cut between characters as a reader sees them, and opens to all of it.
function quotation(text) {
  const quote = (shown) => element("q", { dir: "auto" }, shown);
  const cut = new Intl.Segmenter().segment(text).containing(QUOTED_CHARACTERS);
  if (!cut) return quote(text);
  return element("details", {}, element("summary", {}, quote(`${text.slice(0, cut.index)}…`)), quote(text));
}

export function sourceItem({ document, text, dependence }) {
  const strength = dependence === null ? "" : ` (${dependence.toFixed(1)} nats)`;
  return element("li", {}, `Document ${document + 1}${strength}: `, quotation(text));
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
