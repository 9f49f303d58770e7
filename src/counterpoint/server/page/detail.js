// Shows the candidates of the selected token, before and after the contrast.

import { byId, element, percent } from "./elements.js";

const quoted = (text) => JSON.stringify(text);
const hex = (bytes) => bytes.map((byte) => byte.toString(16).toUpperCase().padStart(2, "0")).join(" ");

// The whole characters in some UTF-8 bytes, and the bytes of a last one that is not finished.
export function splitBytes(bytes) {
  const text = new TextDecoder().decode(Uint8Array.from(bytes), { stream: true });
  const finished = new TextDecoder().decode(Uint8Array.from(bytes));
  return [text, text === finished ? [] : bytes.slice(bytes.findLastIndex((byte) => byte >= 0xc0))];
}

// A token that is part of a character is named by the character that it finishes, or else by its bytes.
function tokenName(step, id, text, character) {
  const bytes = step.bytesOf[id];
  if (!bytes) return quoted(text);
  const [whole, rest] = splitBytes([...step.bytesBefore, ...bytes]);
  if (whole.includes("\ufffd") || !bytes.length) return `bytes ${hex(bytes)}`;
  if (!rest.length) return quoted(whole);
  if (id === step.token_id && !whole) return `start of ${quoted(character)}`;
  return `${whole && `${quoted(whole)} + `}bytes ${hex(rest)}`;
}

function table(ranking, step, character) {
  const rows = ranking.candidates.map((candidate) => {
    const row = element(
      "tr",
      { className: candidate.token_id === step.token_id ? "chosen" : "" },
      element("th", { scope: "row" }, element("bdi", {}, tokenName(step, candidate.token_id, candidate.text, character))),
      element("td", {}, percent(candidate.probability)),
    );
    row.style.setProperty("--share", percent(candidate.probability));
    return row;
  });
  const title = ranking.name === "contrasted" ? "after the contrast" : `${ranking.name} branch`;
  return element("table", {}, element("caption", {}, title), ...rows);
}

function stepParts(step, place, method, character) {
  const facts = [
    place,
    step.token_id !== step.plain_token_id &&
      `Plain decoding would have chosen ${tokenName(step, step.plain_token_id, step.plain_text, character)}.`,
    step.divergence !== null && `Divergence ${step.divergence.toFixed(3)} nats.`,
    step.weight !== null && `Weight ${step.weight.toFixed(3)}.`,
    step.gate !== null && `The gate was ${step.gate ? "open" : "closed"}.`,
    `The method moved ${percent(step.effect)} of the probability.`,
  ];
  const rankings = method === "plain" ? step.top.slice(0, 1) : step.top;
  return [
    element("p", { className: "quiet" }, facts.filter(Boolean).join(" ")),
    element("div", { className: "rankings" }, ...rankings.map((ranking) => table(ranking, step, character))),
  ];
}

// `steps` are the tokens of one selectable part of an answer: most often one, or those of one character.
export function showDetail(steps, method, isEnd) {
  const detail = byId("detail");
  const text = steps.map((step) => step.text).join("");
  const place = (index) => steps.length > 1 && `Token ${index + 1} of ${steps.length}.`;
  const ending = "The model wrote this to end its turn, so it is not part of the answer.";
  detail.replaceChildren(
    element("button", { type: "button", onclick: () => (detail.hidden = true) }, "Close"),
    element("h2", {}, element("bdi", {}, quoted(text)), ` in ${method}`),
    ...(isEnd ? [element("p", {}, ending)] : []),
    ...steps.flatMap((step, index) => stepParts(step, place(index), method, text)),
  );
  detail.hidden = false;
}
