// Draws an answer as its tokens, each shaded by how strongly the method acted there.

import { showDetail, splitBytes } from "./detail.js";
import { element, percent } from "./elements.js";

const THINK_END = "</think>";
const SPECIAL_TOKEN = /^<(?!\/?think>)\S+>$/;
const MOVES = {
  ArrowLeft: (token) => token.previousElementSibling,
  ArrowRight: (token) => token.nextElementSibling,
  Home: (token) => token.parentElement.firstElementChild,
  End: (token) => token.parentElement.lastElementChild,
};
const MIRRORED = { ArrowLeft: "ArrowRight", ArrowRight: "ArrowLeft" };

const isChanged = (step) => step.token_id !== step.plain_token_id;

function heat(step) {
  if (step.gate !== null) return step.gate ? 0.6 : 0;
  return step.divergence === null ? step.effect : Math.min(step.divergence / Math.LN2, 1);
}

export class TokenList {
  count = 0;
  changed = 0;
  // Each selectable part, with its steps. The tokens of one character are one part.
  #parts = [];
  #unfinishedBytes = [];

  constructor(method) {
    this.method = method;
    this.element = element("div", { className: "text", dir: "auto", role: "listbox" });
    this.element.ariaLabel = `The answer of ${method}`;
    this.element.ariaOrientation = "horizontal";
    this.element.addEventListener("keydown", (event) => {
      if (!(event.key in MOVES)) return;
      event.preventDefault();
      const key = (this.element.matches(":dir(rtl)") && MIRRORED[event.key]) || event.key;
      MOVES[key](event.target)?.focus();
    });
  }

  // `bytesOf` has the bytes of the tokens that hold part of a character, by id.
  add(traced, bytesOf = {}) {
    const step = { ...traced, bytesOf, bytesBefore: this.#unfinishedBytes };
    const bytes = bytesOf[step.token_id];
    this.#unfinishedBytes = bytes ? splitBytes([...step.bytesBefore, ...bytes])[1] : [];
    this.count += 1;
    this.changed += isChanged(step);
    const last = this.#parts.at(-1);
    const part = last && !last.span.textContent ? last : this.#newPart();
    part.steps.push(step);
    part.span.textContent += step.text;
    this.#shade(part);
  }

  // Leaves the text that the API returned. What the model wrote after it becomes one mark.
  finish(text, hasReasoning, stopped) {
    for (const { span } of this.#parts.slice(0, -1)) {
      const special = span.textContent.match(SPECIAL_TOKEN)?.[0];
      if (!special || text.includes(special)) continue;
      Object.assign(span, { textContent: "", title: `${special} is a control token, and not part of the answer.` });
      span.classList.add("control");
    }
    const written = this.element.textContent;
    const thought = written.indexOf(THINK_END);
    const from = !hasReasoning ? 0 : thought < 0 ? written.length : thought + THINK_END.length;
    const start = written.indexOf(text, from);
    const end = start < 0 ? written.length - this.#parts.at(-1).span.textContent.length : start + text.length;
    const after = [];
    let position = 0;
    for (const part of this.#parts) {
      const { length } = part.span.textContent;
      part.span.classList.toggle("reasoning", position < from);
      if (stopped && position >= end) after.push(part);
      else if (stopped) part.span.textContent = part.span.textContent.slice(0, end - position);
      position += length;
    }
    const [mark, ...others] = after;
    if (!mark) return;
    for (const part of others) part.span.remove();
    mark.steps = after.flatMap((part) => part.steps);
    Object.assign(mark.span, { textContent: "", ariaLabel: "The end of the answer", title: "The model ended its turn." });
    mark.span.classList.add("end");
    this.#shade(mark);
  }

  #newPart() {
    const part = { span: element("span", { className: "token", role: "option" }), steps: [] };
    // Only one token of an answer is a tab stop. The arrow keys reach the rest.
    part.span.tabIndex = this.#parts.length ? -1 : 0;
    part.span.addEventListener("focus", () => this.#select(part));
    part.span.addEventListener("click", () => this.#select(part));
    this.element.append(part.span);
    this.#parts.push(part);
    return part;
  }

  #shade({ span, steps }) {
    span.classList.toggle("changed", steps.some(isChanged));
    span.style.setProperty("--share", percent(Math.max(...steps.map(heat))));
  }

  #select({ span, steps }) {
    document.querySelector('[aria-selected="true"]')?.removeAttribute("aria-selected");
    for (const part of this.#parts) part.span.tabIndex = part.span === span ? 0 : -1;
    span.ariaSelected = "true";
    showDetail(steps, this.method, span.classList.contains("end"));
    span.scrollIntoView({ block: "nearest" });
  }
}
