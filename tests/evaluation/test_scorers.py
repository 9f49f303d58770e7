"""The measures that load a model, on small real ones, against their reference libraries."""

import bert_score
import pytest
from evaluating import by_system, script_answers
from files import read_lines, write_lines
from mauve import compute_mauve
from sentence_transformers import SentenceTransformer, util
from transformers import pipeline

pytestmark = pytest.mark.slow

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
NLI = "cross-encoder/nli-MiniLM2-L6-H768"
FEATURES = "distilbert/distilgpt2"
SOURCE = "The council closed the old bridge on Monday. Repairs will take a year."
REFERENCE = "A bridge is closed for repairs."


@pytest.fixture
def scores(cli, kit, tmp_path, monkeypatch):
    def run(rows, texts, *flags):
        script_answers(monkeypatch, {"plain": texts})
        data, out = write_lines(tmp_path / "a.jsonl", rows), tmp_path / "out"
        result = cli("eval", data, "--model", kit.folder, "--method", "plain", "--output", out, *flags)
        assert result.status == 0, result.err
        found = [row["systems"]["plain"]["scores"] for row in read_lines(out / "rows.jsonl")]
        return found, by_system(out)["plain"], result.err

    return run


def test_summaries(scores):
    true, false = "The bridge is closed.", "The bridge is open to all."
    rows = [{"context": SOURCE, "reference": REFERENCE}] * 2 + [
        {"context": "It rained all day long. " * 150 + SOURCE}
    ]
    flags = "--bertscore-model", ENCODER, "--bertscore-layer", 5, "--entailment-model", NLI
    (mixed, empty, late), entry, err = scores(
        rows, [f"{true} {false}", "", "Repairs will take a year."], *flags
    )
    assert (entry["task"], "knows only English" in err) == ("summary", False)
    precisions = bert_score.score(
        [f"{true} {false}"] * 2, [REFERENCE, SOURCE], model_type=ENCODER, num_layers=5
    )[0]
    assert [mixed["bert_p_reference"], mixed["bert_p_source"]] == pytest.approx(precisions.tolist(), abs=1e-4)
    classify = pipeline("text-classification", NLI, top_k=None, device="cpu")
    support = [
        max(
            outcome["score"]
            for premise in (
                SOURCE,
                "The council closed the old bridge on Monday.",
                "Repairs will take a year.",
            )
            for outcome in classify({"text": premise, "text_pair": claim})
            if outcome["label"] == "entailment"
        )
        for claim in (true, false)
    ]
    assert support[0] > 0.8 > 0.2 > support[1]
    assert mixed["entailment"] == pytest.approx(sum(support) / 2, abs=1e-4)
    assert empty == dict.fromkeys(["rouge_l", "bert_p_reference", "bert_p_source", "entailment"], 0)
    assert list(late) == ["bert_p_source", "entailment", "copied"]
    assert late["entailment"] > 0.5


def test_a_sentence_copied_from_a_long_source_is_entailed(scores):
    towns = ["Leeds", "Cork", "Perth", "Bergen", "Ghent", "Porto", "Turin", "Graz"]
    things = ["library", "harbour", "stadium", "market", "theatre"]
    news = [
        f"The {thing} in {town}, which opened in {1900 + 11 * row + column}, lost {3 + row * column} staff."
        for row, town in enumerate(towns)
        for column, thing in enumerate(things)
    ]
    answers = [news[13], "The airport in Leeds hired more staff."]
    flags = "--measure", "entailment", "--entailment-model", NLI
    (copied, invented), _, _ = scores([{"context": " ".join(news)}] * 2, answers, *flags)
    assert copied["entailment"] > 0.9
    assert invented["entailment"] < 0.2


def test_an_english_scorer_warns_of_another_language(scores):
    rows = [{"context": "Die alte Brücke wurde am Montag wegen dringender Reparaturen geschlossen."}]
    _, _, err = scores(rows, ["Die Brücke ist zu."], "--measure", "bertscore", "--bertscore-model", ENCODER)
    assert "knows only English, and a has text in de" in err


def test_open_ended_text(scores):
    things = [
        "river",
        "bridge",
        "council",
        "farmer",
        "winter",
        "market",
        "school",
        "harbour",
        "forest",
        "castle",
    ]
    human = [
        f" The {thing} {end}" for thing in things for end in ("was closed.", "is very old", "had 3 names?")
    ]
    written = [*human[:12], *(f"{thing} " * 9 for thing in things), *human[22:]]
    rows = [{"prompt": "News of the old river", "reference": text} for text in human]
    found, entry, err = scores(rows, written, "--embedding-model", ENCODER, "--mauve-model", FEATURES)
    assert (entry["task"], "MAUVE is unsteady" in err) == ("open", True)
    embeddings = SentenceTransformer(ENCODER, device="cpu").encode([rows[0]["prompt"], written[0]])
    assert found[0]["coherence"] == pytest.approx(float(util.cos_sim(*embeddings)), abs=1e-4)
    assert found[12]["repetition"] == pytest.approx(5 / 6)
    expected = compute_mauve(
        p_text=human, q_text=written, featurize_model_name=FEATURES, max_text_length=128
    ).mauve
    interval = entry["intervals"]["mauve"]
    assert interval["low"] < interval["value"] == pytest.approx(expected, abs=1e-6)
    assert expected < 0.95
