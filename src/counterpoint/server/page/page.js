// Sends the form to the server, once for each method, and shows the answers as they stream in.

import { checkList } from "./check.js";
import { citationList } from "./citations.js";
import { keepDrafts, showExample } from "./drafts.js";
import { examples } from "./examples.js";
import { addToken, element, tokenList } from "./tokens.js";

const byId = (id) => document.getElementById(id);
const CANDIDATES = 5;
// The page's requests share cached prefixes with each other, and with no other client.
const CACHE_SALT = crypto.getRandomValues(new Uint32Array(8)).join("-");
let model = null;
let running = null;

async function call(path, options = {}) {
  const key = byId("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("unlock").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function say(text, failed = false) {
  Object.assign(byId("status"), { textContent: text, className: failed ? "error" : "quiet" });
}

async function loadModel() {
  try {
    const { data } = await (await call("v1/models")).json();
    model = data[0];
    const specs = new Set(data.map((card) => card.counterpoint.method).filter((spec) => spec !== "plain"));
    const boxes = [...specs].map((value, index) =>
      element("label", {}, element("input", { type: "checkbox", value, checked: index === 0 }), ` ${value}`),
    );
    byId("methods").replaceChildren(...boxes);
    byId("model").textContent = model.id;
    byId("unlock").hidden = true;
    byId("run").disabled = false;
    say("");
    showRequest();
  } catch (error) {
    const asksForKey = !byId("unlock").hidden && !byId("key").value;
    say(asksForKey ? "This server needs its API key." : error.message, !asksForKey);
  }
}

function chosenMethods() {
  const ticked = [...byId("methods").querySelectorAll(":checked")].map((box) => box.value);
  return [...new Set(["plain", ...ticked, byId("custom").value.trim()])].filter(Boolean);
}

function requestFor(method) {
  const question = byId("question").value;
  const documents = byId("documents").value.split(/^\s*-{3,}\s*$/m).map((text) => text.trim()).filter(Boolean);
  const [path, asked] = model.counterpoint.chat
    ? ["v1/chat/completions", { messages: [{ role: "user", content: question }] }]
    : ["v1/completions", { prompt: `Question: ${question}\nAnswer:`, stop: "\nQuestion:" }];
  const options = { method, max_tokens: byId("length").valueAsNumber, cite: byId("cite").value || undefined };
  const trust = { check: byId("check").checked || undefined, abstain: byId("abstain").checked || undefined };
  return { path, body: { model: model.id, ...asked, documents, ...options, ...trust } };
}

function showRequest() {
  if (!model) return;
  const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = byId("key").value ? ' -H "Authorization: Bearer $COUNTERPOINT_API_KEY"' : "";
  const methods = chosenMethods();
  const commands = methods.slice(methods.length > 1 ? 1 : 0).map((method) => {
    const { path, body } = requestFor(method);
    const url = shell(new URL(path, location.href).href);
    return `curl ${url} -H 'Content-Type: application/json'${key} -d ${shell(JSON.stringify(body, null, 2))}`;
  });
  byId("request").textContent = commands.join("\n\n");
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read()).done; ) {
    const parts = (pending + read.value).split("\n\n");
    pending = parts.pop();
    for (const data of parts.map((part) => part.slice("data: ".length))) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("The connection was lost.");
}

async function answer(method, signal) {
  const list = tokenList(method);
  const note = element("p", { className: "quiet" }, "Waiting…");
  const notes = element("ul", { className: "notes", ariaLabel: `Notes on ${method}` });
  const told = new Set();
  byId("answers").append(element("article", {}, element("h2", {}, method), list, notes, note));
  const { path, body } = requestFor(method);
  const forPage = { stream: true, trace: true, trace_top: CANDIDATES, cache_salt: CACHE_SALT };
  const traced = JSON.stringify({ ...body, ...forPage });
  let count = 0;
  let changed = 0;
  try {
    for await (const chunk of events(await call(path, { method: "POST", body: traced, signal }))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const ending = chunk.choices[0].finish_reason;
      for (const step of chunk.counterpoint.trace) {
        const token = addToken(list, method, step);
        token.classList.toggle("mark", ending === "stop" && step === chunk.counterpoint.trace.at(-1));
        count += 1;
        changed += step.token_id !== step.plain_token_id;
      }
      const facts = [`${count} tokens`, method !== "plain" && `${changed} changed`, ending === "length" && "cut off"];
      note.textContent = facts.filter(Boolean).join(", ");
      for (const text of chunk.counterpoint.notes) {
        if (!told.has(text)) notes.append(element("li", {}, text));
        told.add(text);
      }
      const { citations, check, abstained, answerable } = chunk.counterpoint;
      if (abstained) {
        list.textContent = chunk.choices[0].delta?.content ?? chunk.choices[0].text;
        note.textContent = `Declined. The chance that the documents answer this is ${Math.round(100 * answerable)}%.`;
      }
      if (citations) note.before(citationList(citations));
      if (check) note.before(checkList(check));
    }
  } catch (error) {
    const stopped = { textContent: "Stopped." };
    Object.assign(note, signal.aborted ? stopped : { textContent: error.message, className: "error" });
  }
}

async function run() {
  running?.abort();
  const controller = new AbortController();
  running = controller;
  byId("answers").replaceChildren();
  byId("detail").hidden = true;
  byId("stop").hidden = false;
  say("Writing…");
  const answers = chosenMethods().map((method) => answer(method, controller.signal));
  byId("answers").scrollIntoView({ block: "nearest" });
  await Promise.all(answers);
  if (running !== controller) return;
  if (document.activeElement === byId("stop")) byId("run").focus();
  byId("stop").hidden = true;
  say(controller.signal.aborted ? "Stopped." : "Done.");
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("unlock", loadModel);
onSubmit("ask", () => model && run());
byId("ask").addEventListener("input", showRequest);
byId("ask").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
});
byId("stop").addEventListener("click", () => running.abort());
for (const example of examples) {
  byId("restore").before(element("button", { type: "button", onclick: () => showExample(example) }, example.name));
}
keepDrafts();
loadModel();
