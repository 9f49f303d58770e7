import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from files import read_lines, write_lines
from mill import DOCUMENTS, TRUE, labelled_answers, verdicts

from counterpoint import LLM, InputError
from counterpoint.checking.corruption import made_up_answers
from counterpoint.checking.overlap import find_overlap
from counterpoint.checking.reading import TokenScores
from counterpoint.checking.sources import DocumentIndex
from counterpoint.checking.statistics import auroc, logistic_regression
from counterpoint.checking.support import ReadSentence, with_signals
from counterpoint.words import find_words

UNSEEN = "Room 77 holds hay. Room 77 holds zinc zzz."


@pytest.fixture(scope="module")
def fitted(llm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    return folder, llm.fit_probe(labelled_answers(), folder)


def test_a_probe_learns_what_overlap_cannot_see(llm, untuned, fitted):
    folder, report = fitted
    assert (report.sentences, report.unsupported) == (90, 30)
    assert report.word_overlap == 0.5
    assert report.with_probe > 0.95
    assert verdicts(llm.check(UNSEEN, context=UNSEEN)) == [True, True]
    check = llm.check(UNSEEN, context=UNSEEN, probe=folder, check_threshold=0.5)
    assert verdicts(check) == [True, False]
    assert untuned.check(UNSEEN, context=UNSEEN, probe=folder).support == pytest.approx(
        check.support, abs=1e-3
    )


def test_it_is_one_small_versioned_file(fitted):
    (file,) = fitted[0].iterdir()
    assert (file.name, json.loads(file.read_text())["format_version"]) == ("probe.json", 1)
    assert file.stat().st_size < 10_000


def test_it_goes_with_the_weights_and_not_with_their_name_or_dtype(kit, fitted, tmp_path):
    moved = LLM(shutil.copytree(kit.folder, tmp_path / "moved"), device="cpu", dtype="bfloat16")
    assert verdicts(moved.check(UNSEEN, context=UNSEEN, probe=fitted[0], check_threshold=0.5)) == [
        True,
        False,
    ]
    for other in (kit.base_folder, kit.amateur_folder, kit.adapter_folder):
        with pytest.raises(InputError, match="fitted for another model"):
            LLM(other, device="cpu").check(TRUE, context=DOCUMENTS, probe=fitted[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade Counterpoint"),
        ({"bias": float("nan")}, "is damaged"),
        ({"weights": [1.0]}, "do not fit"),
        ({"layers": [99]}, "is damaged"),
        (None, "holds no probe.json"),
    ],
)
def test_a_bad_file_is_named(llm, fitted, tmp_path, change, message):
    if change:
        (tmp_path / "probe.json").write_text(
            json.dumps(json.loads((fitted[0] / "probe.json").read_text()) | change)
        )
    with pytest.raises(InputError, match=message):
        llm.check(TRUE, context=DOCUMENTS, probe=tmp_path)


def test_a_flag_for_the_whole_answer_is_a_label_too(llm, tmp_path):
    answers = []
    for item in labelled_answers():
        for thing, supported in (("hay", True), ("zinc zzz", False)):
            answers.append(replace(item, answer=f"It holds {thing}.", unsupported=None, supported=supported))
    assert llm.fit_probe(answers, tmp_path).with_probe > 0.95


def test_too_few_labels_are_refused_and_nothing_is_written(llm, tmp_path):
    clean = [replace(item, unsupported=[]) for item in labelled_answers()]
    with pytest.raises(InputError, match="0 unsupported"):
        llm.fit_probe(clean, tmp_path / "probe")
    with pytest.raises(InputError, match="no label"):
        llm.fit_probe([replace(clean[0], unsupported=None)], tmp_path / "probe")
    assert not (tmp_path / "probe").exists()


def test_made_up_answers_mark_exactly_what_their_documents_lack():
    rng = random.Random(0)
    words = "oak hay tin wool salt flax clay rye".split()  # noqa: SIM905
    documents = [
        " ".join(f"Room {row}{n} of Hall holds {rng.choice(words)} today." for n in range(6))
        for row in range(1, 13)
    ]
    answers = made_up_answers([[document] for document in documents], count=20)
    assert len(answers) == 20
    assert any(item.unsupported for item in answers)
    for item in answers:
        start = 0
        for sentence in item.answer.removesuffix(".").split(". "):
            is_marked = any(start <= first < start + len(sentence) for first, _ in item.unsupported)
            assert is_marked != (sentence in " ".join(item.request.context))
            start += len(sentence) + 2


def test_the_command_fits_from_labels_or_from_documents_and_a_resume_notices(cli, kit, tmp_path):
    rows = [
        {"answer": item.answer, "context": item.request.context, "unsupported": item.unsupported}
        for item in labelled_answers()
    ]
    labelled, folder = write_lines(tmp_path / "rows.jsonl", rows), tmp_path / "probe"
    fit = ["--model", kit.folder, "--output", folder]
    result = cli("probe", labelled, *fit)
    assert (result.status, "Word overlap" in result.out) == (0, True), result.err
    check = ["check", labelled, "--model", kit.folder, "--probe", folder, "--output", tmp_path / "out.jsonl"]
    assert cli(*check, "--limit", 2).status == 0
    assert [line["supported"] for line in read_lines(tmp_path / "out.jsonl")] == [False, False]

    documents = [
        {"context": " ".join(f"Room {row}{n} of the hall holds {n} sacks." for n in range(5))}
        for row in range(1, 30)
    ]
    result = cli("probe", write_lines(tmp_path / "documents.jsonl", documents), *fit, "--limit", 30)
    assert (result.status, "no labels" in result.err) == (0, True), result.err
    assert "options changed" in cli(*check).err


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ({}, "line 2 has no label"),
        ({"unsupported": [[3, 99]]}, "has 24 characters"),
        ({"unsupported": ["river"]}, "0 times"),
        ({"supported": "maybe"}, "true or false"),
        ({"supported": True, "unsupported": ["mill"]}, "contradict"),
    ],
)
def test_a_bad_label_is_named_before_the_model_loads(cli, tmp_path, label, message):
    row = {"answer": TRUE, "documents": DOCUMENTS}
    file = write_lines(tmp_path / "rows.jsonl", [row | {"supported": True}, row | label])
    result = cli("probe", file, "--model", "./none", "--output", tmp_path / "probe")
    assert (result.status, message in result.err) == (2, True), result.err


def test_the_statistics():
    assert auroc([0.1, 0.4, 0.35, 0.8, 0.4], [False, False, True, True, True]) == pytest.approx(4.5 / 6)
    generator = torch.Generator().manual_seed(0)
    features = 3 + 2 * torch.randn(20_000, 2, generator=generator)
    labels = torch.rand(20_000, generator=generator) < (features @ torch.tensor([1.0, -0.5]) - 2).sigmoid()
    weights, bias = logistic_regression(features, labels, penalty=1)
    assert [*weights.tolist(), bias] == pytest.approx([1, -0.5, -2], abs=0.1)


def test_a_sentence_is_pooled_evenly_and_by_its_doubtful_tokens():
    text = "mill burned down. Yes"
    spans = torch.tensor([[0, 4], [4, 11], [11, 17], [17, 21]])
    surprisal, zeros = torch.tensor([0.95, 0.95, 1.95, 9.0]), torch.zeros(4)
    scores = TokenScores(spans, surprisal, zeros, zeros, zeros, hidden=torch.eye(4))
    overlap = find_overlap(DocumentIndex({0: "The mill shut down."}), text, find_words(text, 0, 17), ())
    sentence = with_signals(ReadSentence(0, 17, is_claim=True, overlap=overlap), scores)
    # Half of the second mean goes by surprisal, and half to "burned", which the document lacks.
    assert sentence.hidden.tolist() == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0, 1 / 8, 5 / 8, 1 / 4, 0])
