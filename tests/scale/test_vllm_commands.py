"""The commands on vLLM, and the plugin inside `vllm serve`, each in processes of its own."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
from scaling import APART, ENGINE, GPUS, command, pairs, text, vllm_flags
from serving import USER, eventually, running

from counterpoint.scale.vllm.support import SCHEDULER, WORKER


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.skipif(GPUS == 1, reason="needs two GPUs")
def test_run_with_two_way_tensor_parallelism(small, builtin, tmp_path):
    requests = [*pairs(3), *pairs(2, temperature=1.0, seed=2)]
    if not GPUS:
        requests += pairs(1, method=f"lgcd:adapter={small.adapter},beta=3")
    rows = [
        {name: value for name, value in vars(request).items() if value is not None} for request in requests
    ]
    rows = [row | {"contrast_prompt": row["contrast_prompt"] or "x"} for row in rows]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = ["run", tmp_path / "in.jsonl", "--model", small.folder, "--output"]
    result = command(*run, tmp_path / "vllm.jsonl", *vllm_flags(tensor_parallel_size=2), **APART)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert command(*run, tmp_path / "builtin.jsonl", "--device", "cpu").returncode == 0
    assert lines(tmp_path / "vllm.jsonl") == lines(tmp_path / "builtin.jsonl")


def test_generate_and_eval(cli, small, builtin, tmp_path):
    asked = ["--model", small.folder, "--max-tokens", 8]
    result = cli("generate", "Where?", "--context", text(1, 9), "--json", *asked, *vllm_flags())
    assert (
        json.loads(result.out)["token_ids"]
        == builtin.generate("Where?", context=text(1, 9), max_tokens=8).token_ids
    )

    rows = [{"question": "Where?", "context": text(index, 9), "answer": "e"} for index in range(3)]
    (tmp_path / "qa.jsonl").write_text("\n".join(map(json.dumps, rows)))
    written = {}
    for name, flags in (("builtin", ["--device", "cpu"]), ("vllm", vllm_flags())):
        methods = ["--method", "plain", "--method", "cad:alpha=2"]
        result = cli("eval", tmp_path / "qa.jsonl", *asked, *methods, *flags, "--output", tmp_path / name)
        assert result.status == 0, result.err
        files = sorted((tmp_path / name / "predictions" / "qa").iterdir())
        written[name] = [[line["token_ids"] for line in lines(file)] for file in files]
    assert written["builtin"] == written["vllm"] != written["builtin"][::-1]

    (tmp_path / "choice.csv").write_text("question,choices,answer\nWhere?,here|there,here\n")
    result = cli(
        "eval", tmp_path / "choice.csv", *asked[:2], *methods[:2], *flags, "--output", tmp_path / "no"
    )
    assert (result.status, "no scoring" in result.err) == (2, True)


def test_serve(small, builtin, tmp_path):
    flags = [*vllm_flags(), "--device", "auto"]
    with running(tmp_path / "log", small.folder, *flags) as server:
        reply = server.chat(documents=[text(1, 9)], method="cad:alpha=2")
        wanted = builtin.generate(messages=USER, context=text(1, 9), method="cad:alpha=2", max_tokens=12)
        assert reply["choices"][0]["token_ids"] == wanted.token_ids
        assert "hidden states" in server.post(messages=USER, method="dola").text
        assert "tiny@dola" not in server.http.get("/v1/models").text
        assert server.metric("running_choices") == 0


@pytest.fixture
def stock_server(small, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [
        Path(sys.executable).with_name("vllm"),
        "serve",
        small.folder,
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    line += [
        "--scheduler-cls",
        SCHEDULER,
        "--worker-cls",
        WORKER,
        "--api-key",
        "sesame",
        "--dtype",
        "float32",
    ]
    line += ["--served-model-name", "tiny", "--max-model-len", 512]
    line += [] if GPUS else ["--enable-lora", "--lora-modules", f"recall={small.adapter}"]
    for name, value in ENGINE.items():
        line += [f"--{name.replace('_', '-')}", *([] if value is True else [json.dumps(value)])]
    environment = os.environ | APART | {"VLLM_PLUGINS": "counterpoint,cpu_kernels"}
    with (tmp_path / "log").open("w") as log:
        process = psutil.Popen(list(map(str, line)), stdout=log, stderr=subprocess.STDOUT, env=environment)
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}", headers={"Authorization": "Bearer sesame"}, timeout=120
    )

    def up():
        assert process.poll() is None, (tmp_path / "log").read_text()
        with suppress(httpx.TransportError):
            return client.get("/counterpoint/health").status_code == 200

    try:
        eventually(up, 400)
        yield client
    finally:
        client.close()
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()


def test_the_plugin_adds_our_routes_to_vllm_serve(stock_server, builtin, small):
    body = {"model": "tiny", "messages": USER, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    ours, context = "/counterpoint/v1/chat/completions", text(1, 9)
    posts = [
        (ours, body | {"documents": [context], "method": "cad:alpha=2", "trace": True}),
        ("/v1/chat/completions", body),
        # An order over HTTP is not obeyed, as it could name any path.
        ("/v1/chat/completions", body | {"vllm_xargs": {"counterpoint": "{}"}}),
        *([] if GPUS else [(ours, body | {"model": "tiny@lgcd:adapter=recall,beta=3"})]),
    ]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda post: stock_server.post(post[0], json=post[1]).json(), posts))
    asked = [
        {"context": context, "method": "cad:alpha=2"},
        {},
        {},
        {"method": f"lgcd:adapter={small.adapter},beta=3"},
    ]
    wanted = [
        builtin.generate(messages=USER, max_tokens=12, **more).token_ids for more in asked[: len(posts)]
    ]
    assert [reply["choices"][0]["token_ids"] for reply in replies] == wanted
    assert len(replies[0]["counterpoint"]["trace"]) == len(wanted[0])
    assert stock_server.post(ours, json=body, headers={"Authorization": ""}).status_code == 401
    assert stock_server.get("/counterpoint/", headers={"Authorization": ""}).status_code == 200


CLOSING = """
import asyncio, sys
import psutil
from scaling import start

def engines():
    children = [child.as_dict(["cmdline"], ad_value=[]) for child in psutil.Process().children()]
    return [child for child in children if "EngineCore" in " ".join(child["cmdline"])]

if __name__ == "__main__":
    with start(sys.argv[1]) as llm:
        answer = asyncio.run(llm.agenerate(prompt="Hi", max_tokens=3, ignore_eos=True, cache_salt=""))
        print(len(answer.token_ids), len(engines()))
    print(len(engines()))
"""


def test_an_async_answer_and_then_close_ends_the_engines_process(small, tmp_path):
    (tmp_path / "closing.py").write_text(CLOSING)
    tests = Path(__file__).parents[1]
    paths = os.pathsep.join([str(tests / "scale"), str(tests / "support"), *sys.path])
    command = [sys.executable, tmp_path / "closing.py", small.folder]
    environment = os.environ | APART | {"PYTHONPATH": paths}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=400)
    assert result.stdout.split() == ["3", "1", "0"], result.stderr
