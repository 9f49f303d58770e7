// Calls the server. Every failure becomes an Error whose message a user of the page can follow.

import { byId } from "./elements.js";

const LOST = "The connection to the server was lost.";

const failure = (message, status, code) => Object.assign(new Error(message), { status, code });

export async function call(path, options = {}) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw failure("A key has only ASCII characters. Look for curly quotes in this one.", 401);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw failure("The server cannot be reached. Check that it is running.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw failure(key ? "That key is wrong." : "This server needs its API key.", 401);
  // A proxy in front of the server answers in HTML.
  const { error } = await response.json().catch(() => ({}));
  throw failure(error?.message ?? `The server answered with the status ${response.status}.`, response.status, error?.code);
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read().catch(() => ({ done: true }))).done; ) {
    const parts = (pending + read.value).split("\n\n");
    pending = parts.pop();
    for (const data of parts.map((part) => part.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw failure(event.error.message);
      yield event;
    }
  }
  throw failure(LOST);
}
