"""A judge on loopback, whose replies a test decides."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

VERDICT = '{"winner": "tie"}'


def said(content=VERDICT, finish_reason="stop"):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}


def refused(status, message, **details):
    return status, {"error": {"message": message, **details}}


@contextmanager
def judge(respond=lambda call: said()):
    """Yields the URL and the calls so far. `respond` gets each call, and returns a status and a body."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = body["messages"][0]["content"]
            call = SimpleNamespace(path=self.path, headers=self.headers, body=body, text=text)
            calls.append(call)
            status, reply = respond(call)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            with suppress(ConnectionError):  # a client that met an error has left
                self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", calls
        finally:
            server.shutdown()


def mock_endpoint(respond):
    """`respond` gets a question's instruction and material, and returns a reply or an HTTP status."""

    def answer(call):
        instruction, _, material = call.text.rpartition("\n\n")
        reply = respond(instruction, json.loads(material))
        return refused(reply, "no") if isinstance(reply, int) else said(reply)

    return judge(answer)
