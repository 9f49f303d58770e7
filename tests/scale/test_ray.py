"""A real cluster of two nodes, on loopback."""

import json
import socket
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from scaling import GPUS, command, text, vllm_flags
from serving import eventually

ROWS = 32


class Sink(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(200)
        self.end_headers()


@pytest.fixture(scope="module")
def ray_flags():
    # Ray's sockets need a short path.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home,
        HTTPServer(("127.0.0.1", 0), Sink) as sink,
        pytest.MonkeyPatch.context() as patch,
    ):
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        # Without this file Ray probes cloud metadata addresses. It posts one report regardless.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{sink.server_port}/",
        }
        # Ray only counts GPUs, so each node claims one. A worker that asks for none must see none.
        environment |= {"CUDA_VISIBLE_DEVICES": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
        environment |= {"RAY_worker_niceness": "0"}  # or they starve on a busy machine
        for name, value in environment.items():
            patch.setenv(name, value)
        from ray._private.ray_constants import ENABLE_RAY_CLUSTER
        from ray.cluster_utils import Cluster

        assert not ENABLE_RAY_CLUSTER, "Ray would look for its own address by way of a public one."
        node = {"num_cpus": 1, "num_gpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 2**27}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            yield ["--ray-address", cluster.address]
        finally:
            cluster.shutdown()
            sink.shutdown()


@pytest.fixture
def asked(small, tmp_path):
    rows = [{"question": "Where?", "context": text(index, 8), "answer": "e"} for index in range(ROWS)]
    (tmp_path / "qa.jsonl").write_text("\n".join(map(json.dumps, rows)))
    method = [
        "--method-file",
        Path(__file__).with_name("ray_methods.py"),
        "--method",
        f"watched:folder={tmp_path}",
    ]
    return [tmp_path / "qa.jsonl", "--model", small.folder, "--max-tokens", 6, *method]


@pytest.fixture
def local(cli, asked, tmp_path):
    assert cli("run", *asked, "--device", "cpu", "--output", tmp_path / "local.jsonl").status == 0
    next(tmp_path.glob("*.pid")).unlink()
    return (tmp_path / "local.jsonl").read_text()


def test_a_killed_worker_changes_nothing(ray_flags, asked, local, tmp_path):
    (tmp_path / "kill").touch()
    result = command("run", *asked, *ray_flags, "--output", tmp_path / "out.jsonl")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert "on 2 workers" in result.stderr
    assert not (tmp_path / "kill").exists()
    assert len(list(tmp_path.glob("*.pid"))) >= 2
    assert (tmp_path / "out.jsonl").read_text() == local


def test_a_run_moves_from_one_machine_to_a_cluster_and_outlives_its_driver(
    cli, ray_flags, asked, local, tmp_path
):
    run, output = ["run", *asked, "--output", tmp_path / "moved.jsonl"], tmp_path / "moved.jsonl"
    assert cli(*run, "--limit", 3).status == 0
    driver = subprocess.Popen([sys.executable, "-m", "counterpoint", *map(str, [*run, *ray_flags])])
    try:
        eventually(lambda: output.read_text().count("\n") > 3, 200)
    finally:
        driver.kill()
        driver.wait()
    assert output.read_text().count("\n") < ROWS
    result = command(*run, *ray_flags)
    assert result.returncode == 0, result.stderr
    assert output.read_text() == local


def test_a_slow_block_is_waited_for(ray_flags, asked, local, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S", "0.2")  # for Ray's own 30 minutes
    flags = ["--workers", 1, "--worker-gpus", 0, "--limit", 2]
    result = command("run", *asked, *ray_flags, *flags, "--output", tmp_path / "slow.jsonl")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "slow.jsonl").read_text().splitlines() == local.splitlines()[:2]


def test_eval_gives_the_local_figures(cli, ray_flags, asked, tmp_path):
    assert cli("eval", *asked, "--output", tmp_path / "local").status == 0
    result = command("eval", *asked, *ray_flags, "--output", tmp_path / "ray")
    assert result.returncode == 0, result.stderr

    def saved(name):
        (file,) = (tmp_path / name / "predictions" / "qa").iterdir()
        lines = map(json.loads, file.read_text().splitlines())
        (results,) = json.loads((tmp_path / name / "results.json").read_text())["results"]
        return file.name, [(line["key"], line["token_ids"]) for line in lines], results["metrics"]

    assert saved("ray") == saved("local")


def test_workers_can_hold_vllm(ray_flags, asked, local, tmp_path):
    flags = [*ray_flags, *vllm_flags(), "--workers", 1, "--worker-gpus", min(GPUS, 1), "--limit", 4]
    result = command("run", *asked, *flags, "--output", tmp_path / "out.jsonl")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out.jsonl").read_text().splitlines() == local.splitlines()[:4]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--worker-gpus", 2], "No node"), (["--max-model-len", 9999], "On a worker: max_model_len")],
)
def test_what_workers_cannot_do_is_said_before_any_output(ray_flags, asked, tmp_path, flags, cause):
    result = command("run", *asked, *ray_flags, *flags, "--output", tmp_path / "out.jsonl")
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "out.jsonl").exists()


def test_no_cluster_is_started_or_used_unasked(cli, ray_flags, asked, tmp_path, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_ADDRESS", ray_flags[1])
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started."))
    run = ["run", *asked, "--limit", 1, "--output", tmp_path / "out.jsonl"]
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        dead = f"127.0.0.1:{silent.getsockname()[1]}"
        for address, cause in (("local", "HOST:PORT"), ("", "HOST:PORT"), (dead, "No Ray cluster answers")):
            result = cli(*run, "--ray-address", address)
            assert (result.status, cause in result.err) == (2, True)
    assert "need a cluster" in cli(*run, "--workers", 2).err
    assert cli(*run).status == 0
