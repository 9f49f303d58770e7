"""What an operator relies on."""

import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest
from internals import runner_of
from serving import USER, eventually, in_process, running

from counterpoint import LLM
from counterpoint.server.settings import Limits

pytestmark = pytest.mark.slow

ENDLESS = {"messages": USER, "method": "slow", "ignore_eos": True, "max_tokens": 1500}
ORIGIN = "http://app.example"


@pytest.fixture(scope="module")
def guarded(chat_folder, tmp_path_factory):
    flags = ["--max-batch", 2, "--max-queue", 1, "--max-body-bytes", 2000, "--allow-origin", ORIGIN]
    flags += ["--kv-memory", "900kB", "--temperature", 1.5, "--seed", 4, "--share-prefixes"]
    flags += ["--allow-host", "proxy.example"]
    with running(tmp_path_factory.mktemp("log") / "log", chat_folder, *flags, key="sesame") as started:
        yield started


def send(server, body):
    """A client that sends a request and reads nothing."""
    data, url = json.dumps(body), httpx.URL(server.url)
    client = socket.create_connection((url.host, url.port))
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer sesame"
    client.sendall(f"{head}\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode())
    return client


def idle(server):
    return not any(server.metric(name) for name in ("running_choices", "waiting_choices", "kv_cache_bytes"))


def test_the_key_guards_all_but_health_and_the_page(guarded):
    for path in ("/", "/page.js", "/page.css", "/health"):
        assert httpx.get(guarded.url + path).status_code == 200
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}):
        for path in ("/v1/models", "/metrics", "/openapi.json", "/v1/completions", "/health/x"):
            assert httpx.get(guarded.url + path, headers=headers).json()["error"]["code"] == "invalid_api_key"
    assert guarded.http.get("/v1/models").status_code == 200
    assert "sesame" not in guarded.log.read_text()


def test_other_sites_are_refused_unless_allowed(server, guarded):
    assert server.url.startswith("http://127.0.0.1:")

    def get(target, **headers):
        response = target.http.get("/v1/models", headers=headers)
        return response.status_code, response.headers.get("access-control-allow-origin")

    assert get(server, origin=ORIGIN) == (403, None)
    assert get(server, origin=ORIGIN, host="app.example") == (403, None)
    assert get(server, origin=server.url) == (200, None)
    assert get(guarded, origin=ORIGIN) == (200, ORIGIN)
    assert get(guarded, origin="http://other.example") == (403, None)


def test_flags_share_prefixes_and_name_a_proxy(guarded):
    assert httpx.get(guarded.url, headers={"Host": "proxy.example"}).status_code == 200
    guarded.chat(documents=["x" * 200], method="plain")
    before = guarded.metric("reused_tokens_total")
    guarded.chat(documents=["x" * 200], method="plain")
    assert guarded.metric("reused_tokens_total") > before + 200


def test_a_large_body_is_refused_with_or_without_its_length(guarded):
    for content in (b" " * 2001, iter([b" " * 1500] * 2)):
        assert guarded.http.post("/v1/completions", content=content).status_code == 413


def test_large_documents_cost_little_beside_their_own_size(server):
    process, body = (
        psutil.Process(server.process.pid),
        {"documents": ["A word. " * 1_900_000], "truncate": True},
    )
    server.chat(documents=["A word. " * 300], truncate=True)
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(server.chat, **body) for _ in range(2)]
        while not all(reply.done() for reply in replies):
            assert server.http.get("/health").status_code == 200
            peak = max(peak, process.memory_info().rss)
    assert all(reply.result()["counterpoint"]["truncated_tokens"] > 10**6 for reply in replies)
    assert peak - before < 400e6


def test_flags_set_defaults_and_an_open_length_fits_the_budget(guarded, library):
    wanted = library.generate(messages=USER, max_tokens=12, temperature=1.5, seed=4)
    assert guarded.chat()["choices"][0]["token_ids"] == wanted.token_ids
    assert guarded.chat(temperature=0)["choices"][0]["token_ids"] != wanted.token_ids
    assert 256 < guarded.chat(max_tokens=None, ignore_eos=True)["usage"]["total_tokens"] < 2048
    assert "KV memory" in guarded.post(messages=USER, max_tokens=1900).text


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_and_clients_that_leave_free_it(guarded, stream):
    cancelled = guarded.metric("requests_total", outcome="cancelled")
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(send(guarded, ENDLESS | {"stream": stream, "max_tokens": 600}))
        eventually(lambda: (guarded.metric("running_choices"), guarded.metric("waiting_choices")) == (2, 1))
        assert guarded.metric("kv_cache_bytes") > 0
        refused = guarded.post(messages=USER)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    eventually(lambda: guarded.metric("requests_total", outcome="cancelled") == cancelled + 3)
    eventually(lambda: idle(guarded), 10)  # the step in progress ends first
    assert len(guarded.chat(n=3)["choices"]) == 3


def test_a_client_that_never_reads_holds_no_cache(server):
    finished = server.metric("requests_total", outcome="finished")
    large = {
        "method": "plain",
        "stream": True,
        "max_tokens": 500,
        "n": 4,
        "logprobs": True,
        "top_logprobs": 20,
    }
    with send(server, ENDLESS | large):
        server.chat()
        eventually(lambda: server.metric("requests_total", outcome="finished") == finished + 2)
        assert idle(server)


def test_metrics_count_tokens_and_latency_by_method(server):
    names = ["prompt_tokens_total", "completion_tokens_total"]
    names += ["time_to_first_token_seconds_count", "request_latency_seconds_count"]
    before = [server.metric(name, method="arr") for name in names]
    usage = server.chat(method="arr", documents=["Text."])["usage"]
    gains = [server.metric(name, method="arr") - old for name, old in zip(names, before, strict=True)]
    assert gains == [usage["prompt_tokens"], usage["completion_tokens"], 1, 1]


def test_sigterm_finishes_what_is_in_flight(chat_folder, tmp_path):
    with running(tmp_path / "log", chat_folder) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.chat, **ENDLESS | {"max_tokens": 100})
        eventually(lambda: server.metric("running_choices"))
        server.process.send_signal(signal.SIGTERM)
        assert reply.result()["usage"]["completion_tokens"] == 100
        assert server.process.wait(30) == 0


def test_health_tells_of_a_dead_engine(kit, tmp_path):
    with running(tmp_path / "log", kit.folder) as server:
        assert "need a chat template" in server.post(messages=USER).text
        assert server.http.get("/health").status_code == 200
        for method in ("fail:fatal=true", "plain"):
            assert server.post("/v1/completions", prompt="a", method=method).status_code == 503
        assert (server.http.get("/health").status_code, server.metric("engine_up")) == (503, 0)


def test_a_model_that_can_run_nothing_counts_as_dead(chat_folder, monkeypatch):
    llm = LLM(chat_folder, device="cpu")
    runner = runner_of(llm)
    run = runner.run
    with in_process(llm) as server:

        def status(prompt):
            return server.post("/v1/completions", prompt=prompt, max_tokens=2).status_code

        monkeypatch.setattr(runner, "run", lambda feeds: 1 / 0 if len(feeds[0].tokens) > 9 else run(feeds))
        assert [status("x" * 20), status("x"), server.http.get("/health").status_code] == [500, 200, 200]
        monkeypatch.setattr(runner, "run", lambda feeds: 1 / 0)
        assert status("x") == 500
        eventually(lambda: server.http.get("/health").status_code == 503)


def test_a_refusal_does_not_wait_behind_prompts_being_tokenised(chat_folder, monkeypatch):
    from counterpoint.prompts.encoder import TextEncoder

    # More than any default pool has threads.
    places, release, encode = 33, threading.Event(), TextEncoder.encode
    llm = LLM(chat_folder, device="cpu", max_batch=1)
    with (
        in_process(llm, limits=Limits(max_queue=places - 1)) as server,
        ThreadPoolExecutor(places + 1) as pool,
    ):
        monkeypatch.setattr(
            TextEncoder, "encode", lambda *given, **named: release.wait() and encode(*given, **named)
        )
        body = {"prompt": "a", "max_tokens": 1}
        replies = [pool.submit(server.post, "/v1/completions", **body) for _ in range(places + 1)]
        try:
            refused = eventually(
                lambda: [reply.result().status_code for reply in replies if reply.done()], 20
            )
        finally:
            release.set()
        assert refused == [429]
        assert sorted(reply.result().status_code for reply in replies) == [200] * places + [429]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--adapter", "folder"], "NAME=DIR"),
        (["--amateur", "a=b", "--amateur", "a=c"], "twice"),
        (["--adapter", "a=./missing"], "missing"),
        (["--method", "lgcd"], "needs the fine-tune's base"),
        (["--method", "contrastive-search", "--temperature", 0.7], "cannot sample"),
        (["--api-key", " "], "blank"),
        (["--context-between", "docs"], "three dots"),
    ],
)
def test_bad_flags_stop_the_start(cli, chat_folder, flags, cause):
    result = cli("serve", "--model", chat_folder, "--port", 0, *flags)
    assert (result.status, cause in result.err) == (2, True)


@pytest.mark.parametrize(
    ("variable", "flags", "cause"),
    [
        ("", [], "blank"),
        (" \n", [], "blank"),
        (None, ["--api-key", ""], "blank"),
        (None, ["--host", "0.0.0.0"], "has no key"),
        (None, ["--host", "0"], "has no key"),
        ("sesame", ["--no-api-key"], "contradicts"),
        # These pass the check, and end before they listen, as the model is missing.
        ("", ["--no-api-key"], "no model folder"),
        (None, ["--host", "0.0.0.0", "--no-api-key"], "no model folder"),
        ("sesame", ["--host", "0.0.0.0"], "no model folder"),
        (None, ["--host", "localhost"], "no model folder"),
    ],
)
def test_a_server_is_open_only_when_asked(cli, monkeypatch, variable, flags, cause):
    monkeypatch.delenv("COUNTERPOINT_API_KEY", raising=False)
    if variable is not None:
        monkeypatch.setenv("COUNTERPOINT_API_KEY", variable)
    result = cli("serve", "--model", "./missing", "--port", 0, *flags)
    assert (result.status, cause in result.err) == (2, True)


def test_a_taken_port_is_named(cli, server):
    result = cli("serve", "--model", "unused", "--port", httpx.URL(server.url).port)
    assert (result.status, "Cannot listen" in result.err) == (2, True)


def test_a_port_taken_while_the_model_loads_is_named(cli, chat_folder, monkeypatch):
    from counterpoint.server import listening

    bind = listening.bind
    with ExitStack() as stack:

        def overtaken(host, port):
            listener = bind(host, port)
            stack.enter_context(bind(*listener.getsockname())).listen()
            return listener

        monkeypatch.setattr(listening, "bind", overtaken)
        result = cli("serve", "--model", chat_folder, "--port", 0)
    assert (result.status, "Cannot listen" in result.err) == (2, True)


def test_schemathesis_finds_no_server_error(chat_folder, tmp_path):
    with running(tmp_path / "log", chat_folder, "--max-model-len", 128, "--max-tokens", 4) as server:
        # The model's name is fixed, so that requests get past the 404 and into the engine.
        hooks = "import schemathesis\n@schemathesis.hook\ndef map_body(context, body):\n"
        hooks += "    return {**body, 'model': 'tiny', 'method': None} if isinstance(body, dict) else body\n"
        (tmp_path / "hooks.py").write_text(hooks)
        for settings in ("", 'hooks = "hooks.py"'):
            (tmp_path / "schemathesis.toml").write_text(settings)
            command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
            command += ["--checks", "not_a_server_error", "--max-examples", "25", "--seed", "1"]
            result = subprocess.run(
                [*command, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True
            )
            assert result.returncode == 0, result.stdout + result.stderr
        assert server.metric("requests_total", outcome="finished") > 20
