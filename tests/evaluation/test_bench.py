"""`counterpoint bench`: what it compares and reports. No test depends on a timing."""

import json

import pytest

from counterpoint import Request
from counterpoint.datasets.source import Source
from counterpoint.evaluation.bench import compare, workload
from counterpoint.evaluation.bench.systems import Ours, Setup, Timing, Transformers
from counterpoint.models.loading import LoadSettings

ROWS = [{"question": f"Why {n}?", "context": f"{n} because " * (n + 1)} for n in range(5)]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\r\n\r\n".join(map(json.dumps, ROWS)), encoding="utf-8-sig")
    return tmp_path / "rows.jsonl"


@pytest.mark.slow
def test_every_peer_gives_the_tokens_of_the_method_that_it_stands_for(cli, kit, data):
    cd = kit.spec("cd:amateur={amateur},amateur_temperature=0.5")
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
    assert all(row["lowest"] <= row["ratio"] <= row["highest"] for row in report["comparisons"])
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
    setup = Setup(kit.folder, LoadSettings(device="cpu"))
    ours, requests = Ours(setup), [Request(**row) for row in ROWS]
    first = ours.time("counterpoint", "plain", requests, 6, 5)
    fed = ours.llm.stats.tokens_fed
    assert first.token_ids == Transformers(setup).time("generate", "plain", requests, 6, 5).token_ids
    ours.time("counterpoint", "plain", requests, 6, 5)
    assert ours.llm.stats.tokens_fed == 2 * fed


def test_the_ratio_its_spread_and_a_disagreement():
    ours = compare._System("counterpoint", "cad", "ours", 1, [Timing(1, 0, [[1]]), Timing(3, 0, [[2]])])
    peer = compare._System(
        "guidance", "cad:alpha=1", "transformers", 1, [Timing(4, 0, [[1]]), Timing(6, 0, [[3]])]
    )
    assert compare._comparison(ours, peer, sampled=False) == compare.Comparison(
        "cad", "guidance", 2.5, 2, 4, 1, 2
    )
    assert compare._comparison(ours, peer, sampled=True).same_tokens is None


def test_rows_are_chosen_by_length_and_can_share_a_document(kit, data):
    requests = workload.read_requests(Source(data), workload.Selection(2, 1, None, True, 19, 45))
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
