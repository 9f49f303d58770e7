// Draws an answer's tokens, and the candidates of the selected one. All text goes in as text nodes.

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const detail = document.getElementById("detail");
const MOVES = {
  ArrowLeft: (token) => token.previousElementSibling,
  ArrowRight: (token) => token.nextElementSibling,
  Home: (token) => token.parentElement.firstElementChild,
  End: (token) => token.parentElement.lastElementChild,
};

export function tokenList(method) {
  const list = element("div", { className: "text", dir: "auto", role: "listbox" });
  list.ariaLabel = `The answer of ${method}`;
  list.ariaOrientation = "horizontal";
  list.addEventListener("keydown", (event) => {
    if (event.key in MOVES) {
      event.preventDefault();
      MOVES[event.key](event.target)?.focus();
    }
  });
  return list;
}

export function addToken(list, method, step) {
  const token = element("span", { className: "token", role: "option" }, step.text);
  // Only one token of an answer is a tab stop. The arrow keys reach the rest.
  token.tabIndex = list.childElementCount ? -1 : 0;
  token.classList.toggle("changed", step.token_id !== step.plain_token_id);
  token.style.setProperty("--share", percent(heat(step)));
  token.addEventListener("focus", () => select(token, method, step));
  list.append(token);
  return token;
}

function heat(step) {
  if (step.gate !== null) return step.gate ? 0.6 : 0;
  return step.divergence === null ? step.effect : Math.min(step.divergence / Math.LN2, 1);
}

const percent = (share) => `${(100 * share).toFixed(1)}%`;
const quoted = (text) => JSON.stringify(text);

function select(token, method, step) {
  document.querySelector('[aria-selected="true"]')?.removeAttribute("aria-selected");
  token.parentElement.querySelector('[tabindex="0"]').tabIndex = -1;
  token.tabIndex = 0;
  token.ariaSelected = "true";
  const facts = [
    step.token_id !== step.plain_token_id && `Plain decoding would have chosen ${quoted(step.plain_text)}.`,
    step.divergence !== null && `Divergence ${step.divergence.toFixed(3)} nats.`,
    step.weight !== null && `Weight ${step.weight.toFixed(3)}.`,
    step.gate !== null && `The gate was ${step.gate ? "open" : "closed"}.`,
    `The method moved ${percent(step.effect)} of the probability.`,
  ];
  const rankings = method === "plain" ? step.top.slice(0, 1) : step.top;
  detail.replaceChildren(
    element("h2", {}, `${quoted(step.text)} in ${method}`),
    element("p", { className: "quiet" }, facts.filter(Boolean).join(" ")),
    element("div", { className: "rankings" }, ...rankings.map((ranking) => table(ranking, step.token_id))),
  );
  detail.hidden = false;
}

function table(ranking, chosen) {
  const rows = ranking.candidates.map((candidate) => {
    const row = element(
      "tr",
      { className: candidate.token_id === chosen ? "chosen" : "" },
      element("th", { scope: "row" }, quoted(candidate.text)),
      element("td", {}, percent(candidate.probability)),
    );
    row.style.setProperty("--share", percent(candidate.probability));
    return row;
  });
  const title = ranking.name === "contrasted" ? "after the contrast" : `${ranking.name} branch`;
  return element("table", {}, element("caption", {}, title), ...rows);
}
