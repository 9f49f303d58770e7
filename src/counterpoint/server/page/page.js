// The form: it reads the model and its methods, runs each chosen method, and says how that went.

import { showAnswer } from "./answer.js";
import { call } from "./api.js";
import { keepDrafts, savedMethods, showExample } from "./drafts.js";
import { byId, counted, element } from "./elements.js";
import { examples } from "./examples.js";

// One short line with no full stop, which opens a paragraph, is a heading if dashes follow it.
const HEADING = /^(?!.*(\p{L}{2}[.!?]\s|[.!?:;。！？؟।]["'”’)]*$)).{1,100}$/u;
let model = null;
let running = null;

function say(text, failed = false) {
  Object.assign(byId("status"), { textContent: text, className: failed ? "error" : "quiet" });
}

function askForKey(message) {
  byId("unlock").hidden = false;
  byId("key-error").textContent = message;
  byId("key").ariaInvalid = String(Boolean(byId("key").value));
  byId("key").focus();
}

const tickedMethods = () => [...byId("methods").querySelectorAll(":checked")].map((box) => box.value);

function showMethods(cards) {
  const specs = [...new Set(cards.map((card) => card.counterpoint.method))].filter((spec) => spec !== "plain");
  const shown = [...byId("methods").querySelectorAll("input")].map((box) => box.value);
  if (String(shown) === String(specs)) return;
  const ticked = shown.length ? tickedMethods() : (savedMethods() ?? specs.slice(0, 1));
  const box = (value) => element("input", { type: "checkbox", value, checked: ticked.includes(value) });
  byId("methods").replaceChildren(...specs.map((value) => element("label", {}, box(value), ` ${value}`)));
}

// It runs before each run too, as the server may have restarted with another model or a key.
async function loadModel() {
  try {
    const { data } = await (await call("v1/models")).json();
    model = data[0];
    showMethods(data);
    byId("model").textContent = model.id;
    byId("unlock").hidden = true;
    return true;
  } catch (error) {
    if (error.status === 401) askForKey(error.message);
    say(error.message, error.status !== 401);
    return false;
  } finally {
    byId("run").disabled = false;
  }
}

async function unlock() {
  if (!(await loadModel())) return;
  say("");
  for (const failed of byId("answers").querySelectorAll("article:has(> .error)")) failed.remove();
  byId("question").focus();
  previewRequests();
}

function documents() {
  const found = [[]];
  for (const line of byId("documents").value.split("\n")) {
    const lines = found.at(-1);
    const underlines = HEADING.test(lines.at(-1)?.trim() ?? "") && !lines.at(-2)?.trim();
    if (/^\s*-{3,}\s*$/.test(line) && !underlines) found.push([]);
    else lines.push(line);
  }
  return found.map((lines) => lines.join("\n").trim()).filter(Boolean);
}

function requests() {
  const question = byId("question").value;
  const [path, asked] = model.counterpoint.chat
    ? ["v1/chat/completions", { messages: [{ role: "user", content: question }] }]
    : ["v1/completions", { prompt: `Question: ${question}\nAnswer:`, stop: "\nQuestion:" }];
  const options = { max_tokens: byId("length").valueAsNumber, cite: byId("cite").value || undefined };
  for (const id of ["check", "abstain", "truncate"]) options[id] = byId(id).checked || undefined;
  const methods = [...new Set(["plain", ...tickedMethods(), byId("custom").value.trim()])].filter(Boolean);
  const given = documents();
  return methods.map((method) => ({ path, body: { model: model.id, ...asked, documents: given, method, ...options } }));
}

function showRequests(sent) {
  const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = byId("key").value ? ' -H "Authorization: Bearer $COUNTERPOINT_API_KEY"' : "";
  const commands = sent.slice(sent.length > 1 ? 1 : 0).map(({ path, body }) => {
    const url = shell(new URL(path, location.href).href);
    return `curl ${url} -H 'Content-Type: application/json'${key} -d ${shell(JSON.stringify(body, null, 2))}`;
  });
  byId("request").textContent = commands.join("\n\n");
}

// Once there are answers, the request that is shown stays the one that gave them.
function previewRequests() {
  if (model && !byId("answers").childElementCount) showRequests(requests());
}

function outcome(failures, total) {
  if (!failures.length) return "Done.";
  const count = failures.length === total ? "No answer was finished." : `${failures.length} of ${total} answers failed.`;
  return `${count} ${failures[0].message}`;
}

async function run() {
  running?.abort();
  const controller = new AbortController();
  running = controller;
  say("Writing…");
  const isReady = await loadModel();
  if (running !== controller) return;
  byId("stop").hidden = !isReady;
  if (!isReady) return;

  const sent = requests();
  showRequests(sent);
  byId("answers").replaceChildren();
  byId("detail").hidden = true;
  const writing = new Set(sent);
  let review = null;
  const hasWritten = (request, work) => {
    writing.delete(request);
    review = work ?? review;
    if (review && !writing.size && running === controller) say(review);
  };
  const answers = sent.map((request) =>
    showAnswer(request, controller.signal, (work) => hasWritten(request, work)).finally(() => hasWritten(request)),
  );
  byId("answers").scrollIntoView({ block: "nearest" });
  const failures = (await Promise.all(answers)).filter(Boolean);
  if (running !== controller) return;

  if (document.activeElement === byId("stop")) byId("run").focus();
  byId("stop").hidden = true;
  if (controller.signal.aborted) return say("Stopped.");
  say(outcome(failures, sent.length), failures.length > 0);
  if (failures[0]?.status === 401) askForKey(failures[0].message);
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("unlock", unlock);
onSubmit("ask", run);
byId("ask").addEventListener("input", () => {
  byId("document-count").textContent = counted(documents().length, "document");
  previewRequests();
});
byId("ask").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
});
byId("stop").addEventListener("click", () => running.abort());
for (const example of examples) {
  byId("restore").before(element("button", { type: "button", onclick: () => showExample(example) }, example.name));
}
keepDrafts();
loadModel().then(previewRequests);
