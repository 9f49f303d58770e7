// Keeps what the user wrote, through a reload and through the example buttons.
// It stays in this tab's session storage, so no document is left behind once the tab is closed.

import { byId } from "./elements.js";
import { examples } from "./examples.js";

const STORAGE_KEY = "counterpoint-drafts";
const FIELDS = ["documents", "question", "custom", "cite", "length"];
const BOXES = ["check", "abstain", "truncate"];
// The user's texts that an example has replaced, the latest last.
let setAside = [];
let stored = true;

const currentText = () => ({ documents: byId("documents").value, question: byId("question").value });
const same = (one, other) => one.documents === other.documents && one.question === other.question;

function save() {
  const fields = Object.fromEntries(FIELDS.map((id) => [id, byId(id).value]));
  const ticked = BOXES.filter((id) => byId(id).checked);
  const offered = [...byId("methods").querySelectorAll("input")];
  const methods = offered.length ? offered.filter((box) => box.checked).map((box) => box.value) : savedMethods();
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ fields, ticked, methods, setAside }));
    stored = true;
  } catch {
    stored = false;
  }
}

function load() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  } catch {
    return null;
  }
}

export const savedMethods = () => load()?.methods;

// The text in the form as a list of one, or of none if it is blank or an example.
function usersText() {
  const text = currentText();
  const blank = !(text.documents + text.question).trim();
  return blank || [...examples, ...setAside].some((known) => same(known, text)) ? [] : [text];
}

function show(text) {
  byId("documents").value = text.documents;
  byId("question").value = text.question;
  byId("restore").hidden = setAside.length === 0;
  byId("ask").dispatchEvent(new Event("input"));
}

export function showExample(example) {
  setAside.push(...usersText());
  show(example);
}

// Each press goes one text further back, and what it replaces waits at the far end.
function restore() {
  setAside.unshift(...usersText());
  show(setAside.pop());
  byId("documents").focus();
}

export function keepDrafts() {
  const saved = load();
  setAside = saved?.setAside ?? [];
  for (const [id, value] of Object.entries(saved?.fields ?? {})) byId(id).value = value;
  for (const id of saved?.ticked ?? []) byId(id).checked = true;
  byId("ask").addEventListener("input", save);
  byId("restore").addEventListener("click", restore);
  // Where the text is too large to store, or storage is off, the browser asks before it leaves.
  addEventListener("beforeunload", (event) => {
    if (!stored && (setAside.length || usersText().length)) event.preventDefault();
  });
  show(saved || usersText().length ? currentText() : examples[0]);
}
