"""A server, as a real process or inside this one, and a tiny model that can be made to call tools."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import tiny
from prometheus_client.parser import text_string_to_metric_families

USER = [{"role": "user", "content": "Where does it run?"}]
TOOL_TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|turn|>system\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|turn|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|end|>", "content": "text"},
    },
}


def tool_tokenizer():
    tokenizer = tiny.byte_tokenizer(TOOL_TEMPLATE)
    tokenizer.add_tokens(["<call>", "</call>"], special_tokens=True)
    tokenizer.response_template = RESPONSE_TEMPLATE
    return tokenizer


def say(tokenizer, text):
    tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    return f'say:tokens="{" ".join(map(str, tokens))}"'


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log: Path
    http: httpx.Client
    client: openai.OpenAI

    def post(self, path="/v1/chat/completions", **body):
        return self.http.post(path, json=body)

    def chat(self, **body):
        response = self.post(**{"messages": USER, "max_tokens": 12, "return_token_ids": True} | body)
        assert response.status_code == 200, response.text
        return response.json()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        named = [sample for sample in samples if sample.name == f"counterpoint_{name}"]
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


@contextmanager
def in_process(llm, model="tiny", **settings):
    """The routes over this `LLM`, with no port and no log."""
    from starlette.testclient import TestClient

    from counterpoint.server.app import build_app
    from counterpoint.server.service import Service
    from counterpoint.server.settings import ServerSettings

    app = build_app(Service(llm, ServerSettings(str(model), **settings)))
    with TestClient(app, base_url="http://127.0.0.1:8000") as http:
        yield Server(None, "http://127.0.0.1:8000", None, http, None)


@contextmanager
def running(log, model, *flags, key=None):
    command = [
        sys.executable,
        "-m",
        "counterpoint",
        "serve",
        "--model",
        model,
        "--port",
        0,
        "--device",
        "cpu",
    ]
    command += ["--served-model-name", "tiny", "--method-file", Path(__file__).with_name("server_methods.py")]
    environment = {name: value for name, value in os.environ.items() if name != "COUNTERPOINT_API_KEY"}
    environment |= {"COUNTERPOINT_API_KEY": key} if key else {}
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, [*command, *flags])), stderr=output, env=environment)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r" at (http://\S+),", log.read_text())

    try:
        url = eventually(address, 180)[1]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)
        with httpx.Client(base_url=url, headers=headers, timeout=120) as http, client:
            yield Server(process, url, log, http, client)
    finally:
        process.kill()
        process.wait()
