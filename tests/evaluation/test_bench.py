"""`counterpoint bench`: what it compares and reports. No test depends on a timing."""

import json

import pytest

from counterpoint import Request
from counterpoint.datasets.source import Source
from counterpoint.evaluation.bench import compare, worker, workload
from counterpoint.evaluation.bench.systems import (
    CounterpointRuntime,
    RuntimeConfig,
    Timing,
    TransformersRuntime,
)
from counterpoint.models.loading import LoadSettings

ROWS = [{"question": f"Why {n}?", "context": f"{n} because " * (n + 1)} for n in range(5)]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\r\n\r\n".join(map(json.dumps, ROWS)), encoding="utf-8-sig")
    return tmp_path / "rows.jsonl"


@pytest.mark.slow
def test_every_peer_gives_the_tokens_of_the_method_that_it_stands_for(cli, kit, data):
    cd = kit.spec("cd:amateur={amateur}")
    methods = [part for spec in ("plain", "cad:alpha=2", cd) for part in ("--method", spec)]
    peers = [
        part
        for peer in ("generate", "guidance", "two-model", "prompt-lookup", "stock")
        for part in ("--peer", peer)
    ]
    result = cli(
        "bench", data, "--model", kit.folder, "--requests", 2, "--max-tokens", 12, "--json", *methods, *peers
    )
    report = json.loads(result.out)
    agreement = {(row["method"], row["peer"]): row["same_tokens"] for row in report["comparisons"]}
    alike = [
        ("plain", "generate"),
        ("plain", "prompt-lookup"),
        ("cad:alpha=2", "guidance"),
        (cd, "two-model"),
    ]
    alike += [(spec, "stock") for spec in methods[1::2]]
    assert {pair: same for pair, same in agreement.items() if same is not None} == dict.fromkeys(alike, 2)
    ours = {row["method"]: row for row in report["systems"] if row["name"] == "counterpoint"}
    theirs = {row["name"]: row for row in report["systems"]}
    stock = {row["method"]: row for row in report["systems"] if row["name"] == "stock"}
    for row in report["comparisons"]:
        peer = stock[row["method"]] if row["peer"] == "stock" else theirs[row["peer"]]
        speed_up = ours[row["method"]]["tokens_per_second"] / peer["tokens_per_second"]
        assert row["ratio"] == pytest.approx(speed_up)
    assert all(
        row["peak_memory_bytes"] > 10**8 and row["first_token_seconds"] > 0 for row in report["systems"]
    )


@pytest.mark.slow
def test_a_configuration_alone_can_be_timed_in_batches(cli, kit):
    flags = ["--prompt-tokens", 30, "--max-tokens", 4, "--batch", 2, "--method", "plain"]
    result = cli("bench", "--model", f"{kit.folder}/config.json", "--random-weights", *flags)
    assert result.status == 0
    assert "2 rounds, 2 at once" in result.out
    assert "4 of 4" in result.out


def test_padded_batches_of_the_peer_and_rounds_that_start_cold(kit):
    config = RuntimeConfig(kit.folder, LoadSettings(device="cpu"))
    ours, requests = CounterpointRuntime(config), [Request(**row) for row in ROWS]
    first = ours.time("counterpoint", "plain", requests, 6, 5)
    fed = ours.llm.stats.tokens_fed
    assert first.token_ids == TransformersRuntime(config).time("generate", "plain", requests, 6, 5).token_ids
    ours.time("counterpoint", "plain", requests, 6, 5)
    assert ours.llm.stats.tokens_fed == 2 * fed


@pytest.mark.parametrize("options", ["", ",amateur_window=all", ",amateur_window=3,amateur_temperature=2"])
def test_the_two_model_peer_follows_cds_options(kit, options):
    config, spec = RuntimeConfig(kit.folder, LoadSettings(device="cpu")), kit.spec("cd:amateur={amateur}")
    arguments = spec + options, [Request(**ROWS[1])], 8, 1
    ours = CounterpointRuntime(config).time("counterpoint", *arguments)
    assert ours.token_ids == TransformersRuntime(config).time("two-model", *arguments).token_ids


@pytest.mark.parametrize(("temperature", "same_tokens"), [(0, 1), (1, None)])
def test_the_report_of_known_timings(monkeypatch, temperature, same_tokens):
    # After the warm-up, our rounds take 1 and 3 seconds, and the peer's 4 and 6.
    timings = {
        "counterpoint": [Timing(99, 9, [[0]]), Timing(1, 0.5, [[1, 1]]), Timing(3, 1.5, [[2, 2]])],
        "guidance": [Timing(99, 9, [[0]]), Timing(4, 2, [[1, 1]]), Timing(6, 4, [[3, 3]])],
    }
    order = []

    class Scripted:
        def call(self, function, *arguments):
            if function is worker.time:
                order.append(arguments[0])
                return timings[arguments[0]].pop(0)
            return {worker.load: "packed", worker.peak_memory: 7, worker.hardware: "a CPU"}[function]

        def close(self):
            pass

    monkeypatch.setattr(worker, "RuntimeProcess", Scripted)
    request = Request(**ROWS[0])
    plan = compare.BenchPlan(["cad"], ["guidance"], request, [[request]] * 2, 2, 1, 1)
    report = compare.compare(RuntimeConfig("m", LoadSettings(), temperature=temperature), plan)
    assert report.comparisons == [compare.SpeedComparison("cad", "guidance", 2.5, 2, 4, same_tokens, 2)]
    assert [(row.tokens_per_second, row.first_token_seconds) for row in report.systems] == [(1, 1), (0.4, 3)]
    assert order[2:] == ["counterpoint", "guidance", "guidance", "counterpoint"]


def test_rows_are_chosen_by_length_and_can_share_a_document(kit, data):
    requests = workload.read_requests(Source(data), workload.RowSelection(2, 1, None, True, 19, 45))
    assert [request.question for request in requests] == ["Why 2?", "Why 3?"]
    (document,) = {request.context for request in workload.share_one_document(requests, kit.tokenizer, 200)}
    assert len(kit.tokenizer.encode(document, add_special_tokens=False)) == 200


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (None, ["--requests", 9], "has 5 fitting rows"),
        (None, ["--peer", "guidance", "--batch", 2], "--peer-batch 1"),
        (None, ["--peer", "guidance", "--no-context"], "needs a context"),
        (None, ["--peer", "two-model"], "needs an amateur"),
        pytest.param(None, ["--method", "cad", "--no-context"], "has no context", marks=pytest.mark.slow),
        (None, ["--random-weights"], "Leave out the data file"),
        ('{"question": "a"}\n{"question": ', [], "line 2: not JSON"),
        ('{"note": "a"}', [], "line 1: it has no question"),
    ],
)
def test_a_mistake_exits_with_2(cli, kit, data, text, flags, message):
    if text:
        data.write_text(text)
    result = cli("bench", data, "--model", kit.folder, *flags)
    assert result.status == 2
    assert message in result.err
