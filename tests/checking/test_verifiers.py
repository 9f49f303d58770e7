"""Each kind of published checker, as a tiny model whose verdict is set by hand."""

import pytest
import tiny
import torch
from mill import DOCUMENTS, FALSE, MIXED, TRUE, verdicts
from tiny_verifiers import KINDS, constant, pair_tokenizer
from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
)

from counterpoint import InputError
from counterpoint.checking import verifiers
from counterpoint.checking.sources import DocumentIndex


@pytest.mark.parametrize("kind", KINDS)
def test_its_verdict_moves_ours_in_its_own_direction(llm, kind, tmp_path):
    auto_class, labels, supported = KINDS[kind]
    agreeing = constant(tmp_path / "yes", auto_class, labels, supported)
    doubting = constant(tmp_path / "no", auto_class, labels, 1 - supported)
    answer = "Hello! The mill was closed by a flood in 1902. The mill closed in 1903."
    low, alone, high = (
        llm.check(answer, context=DOCUMENTS, verifier=name) for name in (doubting, None, agreeing)
    )
    assert low.sentences[1].support < alone.sentences[1].support < high.sentences[1].support
    assert (verdicts(low), verdicts(high)) == ([True, False, False], [True, True, False])


@pytest.mark.parametrize("kind", ["minicheck", "lettucedetect"])
def test_it_reads_every_word_of_texts_that_are_longer_than_its_window(kind, tmp_path):
    verifier = verifiers.load_verifier(constant(tmp_path, *KINDS[kind]), torch.device("cpu"))
    read = []
    verifier._model.register_forward_pre_hook(
        lambda _, __, inputs: read.append(inputs["input_ids"][0]), with_kwargs=True
    )
    document, claim = (
        " ".join(f"{letter}{number}" for number in range(count)) for letter, count in (("d", 60), ("c", 25))
    )
    verifier.log_odds(DocumentIndex({0: document}), "Why?", claim, [(0, len(claim))])
    texts = " ".join(pair_tokenizer().batch_decode([tokens.tolist() for tokens in read]))
    assert max(map(len, read)) <= 128
    assert all(word in texts for word in f"{document} {claim}".split())


def test_a_token_classifier_blames_only_the_sentence_that_holds_the_token(tmp_path, monkeypatch):
    verifier = verifiers.load_verifier(constant(tmp_path, *KINDS["lettucedetect"]), torch.device("cpu"))
    wolf = pair_tokenizer().convert_tokens_to_ids("W")
    monkeypatch.setattr(
        verifier, "_run", lambda inputs: 6 * torch.eye(2)[(inputs["input_ids"][0] == wolf).long()]
    )
    claims = [(MIXED.index(text), MIXED.index(text) + len(text)) for text in (TRUE, FALSE)]
    assert verifier.log_odds(DocumentIndex({0: "Wolves."}), "", MIXED, claims).tolist() == [6, -6]


@torch.no_grad()
def test_minichecks_t5_is_read_from_its_first_token(tmp_path):
    sizes = {
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 16,
        "num_layers": 1,
        "num_heads": 2,
        "vocab_size": tiny.VOCABULARY,
    }
    model = tiny.randomise(AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", **sizes)))
    verifier = verifiers.load_verifier(
        tiny.save(tmp_path / "MiniCheck", model, pair_tokenizer()), torch.device("cpu")
    )
    tokens = pair_tokenizer()(f"predict: It is cold.</s>{TRUE}", return_tensors="pt").input_ids
    logits = model(input_ids=tokens, decoder_input_ids=torch.tensor([[0]])).logits[0, 0]
    found = verifier.log_odds(DocumentIndex({0: "It is cold."}), "", TRUE, [(0, len(TRUE))])
    assert found.tolist() == pytest.approx([float(logits[209] - logits[3])], abs=1e-4)


def test_other_models_are_refused(kit, llm, tmp_path, monkeypatch):
    sentiment = constant(tmp_path / "moods", AutoModelForSequenceClassification, ["sad", "glad"], 0)
    for name in (sentiment, kit.folder):
        with pytest.raises(InputError, match="no verifier that Counterpoint knows"):
            llm.check(TRUE, context=DOCUMENTS, verifier=name)
    monkeypatch.setattr(
        verifiers.SentenceVerifier,
        "_pair",
        lambda _, premise, claim: torch.tensor(-5 if claim == premise else 5),
    )
    with pytest.raises(InputError, match="labels are not in the usual order"):
        llm.check(TRUE, context=DOCUMENTS, verifier=constant(tmp_path / "reversed", *KINDS["minicheck"]))
