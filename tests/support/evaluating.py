"""What the tests of `eval` share."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from files import read_lines

from counterpoint.evaluation import predictions


def by_system(folder, dataset=None):
    results = json.loads((folder / "results.json").read_text())["results"]
    return {entry["system"]: entry for entry in results if dataset in (None, entry["dataset"])}


def saved_predictions(folder, system):
    return read_lines(folder / by_system(folder)[system]["predictions"])


def script_answers(monkeypatch, answers):
    """Has each method write the given texts or predictions, so that measures can be worked out by hand."""

    def generate(llm, requests):
        for answer in answers[requests[0].method][: len(requests)]:
            yield {"text": answer, "tokens": 1} if isinstance(answer, str) else dict(answer)

    monkeypatch.setattr(predictions, "_generate", generate)


@contextmanager
def mock_endpoint(respond):
    """`respond` gets a question's instruction and material, and returns a reply or an HTTP status."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            instruction, _, material = body["messages"][0]["content"].rpartition("\n\n")
            calls.append(self.headers["Authorization"])
            reply = respond(instruction, json.loads(material))
            content = {"choices": [{"index": 0, "message": {"role": "assistant", "content": reply}}]}
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            with suppress(ConnectionError):  # a client that met an error has left
                self.wfile.write(
                    json.dumps({"error": {"message": "no"}} if isinstance(reply, int) else content).encode()
                )

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", calls
        finally:
            server.shutdown()
