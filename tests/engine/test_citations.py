"""Citations, against log-probabilities taken straight from transformers."""

import json

import pytest
import reference as ref
import tiny
from cases import CONTEXT, QUESTION, Recite, qa_prompt, recite
from files import write_lines
from internals import runner_of

from counterpoint import LLM, InputError, Request
from counterpoint.engine.jobs import score as scoring

DOCUMENTS = [CONTEXT, " ", "It is cold. Ice forms in May."]
EVERY = {"cite": True, "cite_threshold": -1e6}


def logprob(kit, prompt, text, before=""):
    tokens, start = kit.tokenizer.encode(prompt), kit.tokenizer.encode(before, add_special_tokens=False)
    targets = kit.tokenizer.encode(text, add_special_tokens=False)
    rows = ref.run(kit.model, [*tokens, *start, *targets]).logits[0, -len(targets) - 1 : -1].log_softmax(-1)
    return float(rows[range(len(targets)), targets].sum())


def table(citation):
    return {(span.document, span.text): span.dependence for span in citation.sources}


@pytest.mark.parametrize("engine", ["llm", "untuned"])
def test_each_sentence_gets_its_own_fall_in_log_probability(kit, engine, request, monkeypatch):
    monkeypatch.setattr(scoring, "ROUND_POSITIONS", 7)
    llm = request.getfixturevalue(engine)
    method = recite(kit.tokenizer, "Nörth.\n1901\nÉnd")
    done = llm.generate(QUESTION, context=DOCUMENTS, method=method, cite="sentence", cite_threshold=-1e6)
    assert [citation.text for citation in done.citations] == ["Nörth.", "1901", "Énd"]
    without = {
        (0, CONTEXT): "It is cold. Ice forms in May.",
        (2, "It is cold."): f"{CONTEXT}\n\nIce forms in May.",
        (2, "Ice forms in May."): f"{CONTEXT}\n\nIt is cold.",
    }
    for citation in done.citations:
        said = citation.text, done.text[: citation.start]
        whole = logprob(kit, qa_prompt(f"{CONTEXT}\n\n{DOCUMENTS[2]}"), *said)
        wanted = {key: whole - logprob(kit, qa_prompt(rest), *said) for key, rest in without.items()}
        assert table(citation) == pytest.approx(wanted, abs=2e-3)
        assert citation.dependence == pytest.approx(whole - logprob(kit, qa_prompt(" "), *said), abs=2e-3)
        assert list(table(citation)) == sorted(wanted, key=wanted.get, reverse=True)
        assert all(DOCUMENTS[span.document][span.start : span.end] == span.text for span in citation.sources)
    assert llm.stats.kv_bytes == 0


@pytest.mark.parametrize(
    "options",
    [
        {"method": "adacad", "temperature": 1, "seed": 2},
        {"method": "cad", "beams": 3},
        {"method": "contrastive-search"},
        {"method": "dola"},
        {"method": "lgcd:adapter={adapter},cache=shared"},
    ],
)
def test_citing_changes_no_answer_and_is_the_models_own_whatever_wrote_it(kit, llm, options):

    asked = options | {"context": DOCUMENTS, "max_tokens": 10, "method": kit.spec(options["method"])}
    pieces = list(llm.stream(QUESTION, **asked, **EVERY))
    done = pieces[-1].completion
    assert (done.token_ids, "".join(pieces)) == (llm.generate(QUESTION, **asked).token_ids, done.text)
    again = llm.generate(QUESTION, context=DOCUMENTS, max_tokens=10, method=Recite(done.token_ids), **EVERY)
    assert len(table(done.citations[0])) == 2
    assert table(done.citations[0]) == pytest.approx(table(again.citations[0]), abs=2e-3)


def test_the_threshold_parts_sources_from_shared_and_absent_dependence(kit, llm):
    def cited(threshold):
        asked = {"context": [CONTEXT, CONTEXT], "method": "cad", "max_tokens": 12, "cite": True}
        return llm.generate(QUESTION, **asked, cite_threshold=threshold).citations[0]

    every = cited(-1e6)
    alone, together = every.sources[0].dependence, every.dependence
    assert alone < together - 0.1
    between, above = cited(alone + 0.05), cited(together + 0.05)
    assert (between.sources, between.uses_context) == ((), True)
    assert (above.sources, above.uses_context) == ((), False)


def test_context_inside_a_prompt_is_left_out_in_its_place(kit, llm):
    prompt = "A <d>First.</d> B <d>Second.</d> C"
    method = recite(kit.tokenizer, "North")
    (found,) = llm.generate(
        prompt=prompt, context_between=[("<d>", "</d>")], method=method, **EVERY
    ).citations
    wanted = {
        (index, text): logprob(kit, prompt, "North") - logprob(kit, prompt.replace(text, ""), "North")
        for index, text in enumerate(["First.", "Second."])
    }
    assert table(found) == pytest.approx(wanted, abs=2e-3)
    bare = logprob(kit, "A <d></d> B <d></d> C", "North")
    assert found.dependence == pytest.approx(logprob(kit, prompt, "North") - bare, abs=2e-3)


def test_reasoning_and_stop_strings_belong_to_no_sentence(kit):
    template = tiny.CHAT_TEMPLATE + "{# </think> #}"
    llm = LLM(kit.model, tiny.byte_tokenizer(template))
    thought = "<think>Hm.</think>\n"
    method = recite(kit.tokenizer, f"{thought}North##x")
    asked = {"prompt": "<d>First.</d>", "context_between": [("<d>", "</d>")]}
    turn = [{"role": "user", "content": asked.pop("prompt")}]
    (found,) = llm.generate(messages=turn, **asked, method=method, stop="##", **EVERY).citations
    whole, bare = (
        logprob(kit, f"<|turn|>user\n<d>{text}</d><|end|><|turn|>assistant\n", "North", thought)
        for text in ("First.", "")
    )
    assert (found.text, found.dependence) == ("North", pytest.approx(whole - bare, abs=2e-3))


def test_only_what_truncation_kept_is_cited(kit):
    llm = LLM(kit.folder, max_model_len=160, device="cpu")
    documents = ["It is cold.", CONTEXT * 9, "Never read."]
    done = llm.generate(QUESTION, context=documents, truncate=True, max_tokens=8, **EVERY)
    sources = {span.document: span.text for span in done.citations[0].sources}
    assert sources.keys() == {0, 1}
    assert documents[1].startswith(sources[1])
    assert sources[1] != documents[1]


def test_preempted_requests_cite_the_same(kit, llm):
    requests = [Request(QUESTION, context=[f"{index} {CONTEXT}", "It is cold."]) for index in range(4)]
    tight = LLM(kit.folder, kv_memory=runner_of(llm).cache_bytes(520), max_step_tokens=40, device="cpu")
    found, wanted = (
        engine.generate(requests, method="adacad", max_tokens=60, ignore_eos=True, **EVERY)
        for engine in (tight, llm)
    )
    assert tight.stats.preemptions
    for first, second in zip(found, wanted, strict=True):
        assert table(first.citations[0]) == pytest.approx(table(second.citations[0]), abs=5e-3)


def test_the_next_question_still_finds_the_documents_cached(kit):
    llm = LLM(kit.folder, device="cpu")
    llm.generate(QUESTION, context=DOCUMENTS, method="plain", max_tokens=4, cite=True)
    fed = llm.stats.tokens_fed
    llm.generate("Why?", context=DOCUMENTS, method="plain", max_tokens=1)
    assert llm.stats.tokens_fed - fed < 20


def test_citing_fits_wherever_the_answer_does(kit, llm):
    asked = {"context": [CONTEXT * 8, "It is cold."], "method": "plain", "max_tokens": 4, **EVERY}
    wanted = llm.generate(QUESTION, **asked)
    tight = LLM(
        kit.folder, kv_memory=runner_of(llm).cache_bytes(wanted.usage.total_tokens + 64), device="cpu"
    )
    assert table(tight.generate(QUESTION, **asked).citations[0]) == pytest.approx(
        table(wanted.citations[0]), abs=5e-3
    )


def test_an_empty_answer_has_no_citations(kit, llm):
    assert (
        llm.generate(QUESTION, context=CONTEXT, method=recite(kit.tokenizer, ""), cite=True).citations == []
    )
    assert llm.generate(QUESTION, context=CONTEXT, max_tokens=1, cite=False).citations is None


def test_evidence_names_a_sentence_that_two_documents_hold(kit, llm):
    documents = ["It is cold. Ice forms in May.", "Ice forms in May.", "The mill is red."]
    method = recite(kit.tokenizer, "Ice forms in May.")
    (citation,) = llm.generate(
        QUESTION, context=documents, method=method, cite=True, cite_threshold=1e6
    ).citations
    assert citation.sources == ()
    assert [(span.document, span.start, span.dependence) for span in citation.evidence] == [
        (0, 12, None),
        (1, 0, None),
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"question": QUESTION, "cite": True}, "has none"),
        ({"prompt": "a", "contrast_prompt": "b", "cite": True}, "has none"),
        ({"question": QUESTION, "context": CONTEXT, "cite": "words"}, "'document' or 'sentence'"),
        ({"question": QUESTION, "context": CONTEXT, "cite_threshold": 3}, "Set cite too"),
        ({"question": QUESTION, "context": "No!\n" * 257, "cite": "sentence"}, "up to 256 sentences"),
    ],
)
def test_refusals(llm, fields, message):
    with pytest.raises(InputError, match=message):
        llm.generate(**fields)


def test_generate_and_run_cite(cli, kit, llm, tmp_path):
    (file := tmp_path / "notes.txt").write_text(DOCUMENTS[2])
    flags = ["--model", kit.folder, "--max-tokens", 10, "--cite", "--cite-threshold", -1e6]
    wanted = llm.generate(QUESTION, context=DOCUMENTS[::2], max_tokens=10, **EVERY).citations[0]
    shown = cli("generate", QUESTION, "--context", CONTEXT, "--context-file", file, *flags).out
    for source in wanted.sources:
        assert (
            f"{['Document 1', file][source.document]} ({source.dependence:.1f} nats): {source.text}" in shown
        )

    rows = write_lines(tmp_path / "rows.jsonl", [{"question": QUESTION, "context": DOCUMENTS[::2]}])
    command = ["run", rows, "--output", tmp_path / "out.jsonl", *flags]
    assert cli(*command, "--cite-by", "sentence").status == 0
    sources = json.loads((tmp_path / "out.jsonl").read_text())["citations"][0]["sources"]
    assert sorted((span["document"], span["start"]) for span in sources) == [(0, 0), (1, 0), (1, 12)]
    assert "options changed" in cli(*command).err
