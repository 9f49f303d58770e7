// One method's card: it sends the request, and shows the answer as it streams in.

import { call, events } from "./api.js";
import { checkList } from "./check.js";
import { citationList } from "./citations.js";
import { byId, counted, element } from "./elements.js";
import { TokenList } from "./tokens.js";

const CANDIDATES = 5;
// The page's requests share cached prefixes with each other, and with no other client.
const CACHE_SALT = crypto.getRandomValues(new Uint32Array(8)).join("-");

// The server's own advice names flags and fields that the page does not have.
function advice(error, body) {
  if (error.code === "context_length_exceeded") {
    const cut = body.truncate || !body.documents.length ? "" : ', or tick "Cut the text to fit"';
    return `The text is too long for this model. Shorten it${cut}.`;
  }
  if (error.status === 400 && !body.documents.length && error.message.includes("no context")) {
    return "This method has no context to contrast. Paste a document under Documents, or untick the method.";
  }
  return error.message;
}

// Resolves to the error that ended the answer, or to null. `onReview` hears when its text is whole.
export async function showAnswer({ path, body }, signal, onReview) {
  const { method } = body;
  const tokens = new TokenList(method);
  const state = element("p", { className: "quiet" }, "Waiting…");
  const notes = element("ul", { className: "notes", ariaLabel: `Notes on ${method}` });
  byId("answers").append(element("article", {}, element("h2", {}, method), tokens.element, notes, state));
  const forPage = { stream: true, trace: true, trace_top: CANDIDATES, cache_salt: CACHE_SALT };
  const told = new Set();
  let text = "";
  let hasReasoning = false;
  try {
    const response = await call(path, { method: "POST", body: JSON.stringify({ ...body, ...forPage }), signal });
    for await (const { choices: [choice], counterpoint: report } of events(response)) {
      text += choice.delta?.content ?? choice.text ?? "";
      hasReasoning ||= Boolean(choice.delta?.reasoning_content);
      for (const step of report.trace) tokens.add(step, report.partial_tokens);
      for (const note of report.notes.filter((note) => !told.has(note))) {
        notes.append(element("li", {}, note));
        told.add(note);
      }
      const ending = choice.finish_reason;
      const facts = [counted(tokens.count, "token"), method !== "plain" && `${tokens.changed} changed`];
      state.textContent = [...facts, ending === "length" && "cut off"].filter(Boolean).join(", ");
      if (report.reviewing && (body.cite || body.check)) {
        const work = body.cite ? "Finding citations…" : "Checking the sentences…";
        state.textContent += `. ${work}`;
        onReview(work);
      }
      if (report.abstained) {
        tokens.element.textContent = text;
        state.textContent = `Declined. The chance that the documents answer this is ${Math.round(100 * report.answerable)}%.`;
      } else if (ending) tokens.finish(text, hasReasoning, ending === "stop");
      if (report.citations) state.before(citationList(report.citations));
      if (report.check) state.before(checkList(report.check));
    }
    return null;
  } catch (error) {
    Object.assign(state, signal.aborted ? { textContent: "Stopped." } : { textContent: advice(error, body), className: "error" });
    return { message: state.textContent, status: error.status };
  }
}
