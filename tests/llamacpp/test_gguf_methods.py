"""A float32 GGUF file gives the reference's tokens, with every method and option that it takes."""

import json

import pytest
import reference as ref
import tiny
import torch
from cases import CONTEXT, QUESTION, SCORING_SPECS, SPECS, references
from internals import models_of
from mill import DOCUMENTS, FALSE, TRUE, labelled_answers, verdicts
from peft import PeftModel
from transformers import AutoModelForCausalLM

from counterpoint import LLM, InputError, Request, extract
from counterpoint.models.adapter_folder import read_record
from counterpoint.runners.base import Feed
from counterpoint.runners.llamacpp import adapter, pool

REFUSED = {
    "lgcd:adapter={adapter},cache=shared": "Use cache=own",
    "lgcd:base={base},rank=8": "cannot be extracted from the GGUF model",
    'dola:layers="0,1"': "dola needs the states of early layers",
}
ASK = {"question": QUESTION, "context": CONTEXT, "max_tokens": 16, "ignore_eos": True}


def spec_for(spec, kit, files):
    """The base is a GGUF file too, and the amateur stays a transformers folder."""
    return kit.spec(spec.replace("{base}", files["base"]))


def test_each_method_follows_its_reference_alone_and_in_a_mixed_batch(kit, files, gguf_llm):
    rules = {spec: rule for spec, rule in references(kit).items() if spec not in REFUSED}
    requests = [
        Request(method=spec_for(spec, kit, files), logprobs=5 if spec in SCORING_SPECS else None, **ASK)
        for spec in rules
    ]
    for request, rule, together in zip(requests, rules.values(), gguf_llm.generate(requests), strict=True):
        ref.assert_follows(together, rule)
        assert gguf_llm.generate(request).token_ids == together.token_ids, request.method
    assert gguf_llm.runners[files["base"]].name == "llamacpp"


@pytest.mark.parametrize(("spec", "message"), REFUSED.items())
def test_what_cannot_work_is_refused_before_any_pass(kit, gguf_llm, spec, message):
    assert spec in SPECS
    passes = gguf_llm.stats.passes
    with pytest.raises(InputError, match=message):
        gguf_llm.generate(method=kit.spec(spec), **ASK)
    assert gguf_llm.stats.passes == passes


def test_an_amateur_may_be_gguf_under_either_kind_of_expert(kit, files, llm, gguf_llm):
    expected = llm.generate(method=f"cd:amateur={kit.base_folder}", **ASK).token_ids
    for expert in (llm, gguf_llm):
        assert expert.generate(method=f"cd:amateur={files['base']}", **ASK).token_ids == expected


@pytest.mark.parametrize(
    "options",
    [
        {"beams": 5},
        {"beams": 63},
        {"temperature": 1.2, "seed": 3},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": ["north", "서울"]}}}},
    ],
)
def test_options_give_the_tokens_that_transformers_weights_give(llm, gguf_llm, options):
    # llama.cpp also ends an answer at <|end|>, which it knows by name.
    ask = {"context": CONTEXT, "max_tokens": 10, "logit_bias": {tiny.END: -100}} | options
    assert gguf_llm.generate(QUESTION, **ask).text == llm.generate(QUESTION, **ask).text


def test_a_model_that_gives_no_hidden_states_is_refused_what_needs_them(files, tmp_path):
    llm = LLM(files["hybrid"])
    with pytest.raises(InputError, match="contrastive-search needs the states of the last layer"):
        llm.generate(method="contrastive-search", **ASK)
    with pytest.raises(InputError, match="A probe reads hidden states"):
        llm.fit_probe(labelled_answers(), tmp_path)
    assert llm.stats.passes == 0


def test_recurrent_states_are_freed_after_a_wide_request(files):
    llm = LLM(files["hybrid"])
    llm.generate(prompt="The mill", beams=20, max_tokens=3)
    assert models_of(llm)[0].runner.pool._capacity.sequences == pool.FIRST_SEQUENCES


def test_more_beams_than_llama_cpp_has_sequences_for_are_refused(files, llm, gguf_llm):
    with pytest.raises(InputError, match="allows cd up to 63 beams"):
        llm.generate(method=f"cd:amateur={files['sliding']}", beams=64, **ASK)
    with pytest.raises(InputError, match="allows auto up to 63 beams"):
        gguf_llm.generate(beams=64, **ASK)


def test_scores_citations_and_checks_equal_those_of_transformers_weights(llm, gguf_llm):
    choices = [f" choice {number}" * number for number in range(1, 40)]
    ours, theirs = (engine.score(QUESTION, choices, context=CONTEXT) for engine in (gguf_llm, llm))
    assert ours == pytest.approx(theirs, rel=1e-4)

    ours, theirs = (engine.check(f"{TRUE} {FALSE}", context=DOCUMENTS) for engine in (gguf_llm, llm))
    assert verdicts(ours) == [True, False]
    assert ours.support == pytest.approx(theirs.support, abs=1e-3)

    ours, theirs = (engine.generate(cite=True, **ASK).citations for engine in (gguf_llm, llm))
    assert ours
    assert [cited.dependence for cited in ours] == pytest.approx([c.dependence for c in theirs], abs=1e-2)


def test_a_probe_reads_the_last_layer_and_is_tied_to_its_file(files, gguf_llm, tmp_path):
    report = gguf_llm.fit_probe(labelled_answers(), tmp_path)
    assert report.with_probe > 0.9 > report.word_overlap
    assert json.loads((tmp_path / "probe.json").read_text())["layers"] == [gguf_llm.info.layers]
    unseen = "Room 77 holds hay. Room 77 holds zinc zzz."
    assert verdicts(gguf_llm.check(unseen, context=unseen, probe=tmp_path, check_threshold=0.5)) == [
        True,
        False,
    ]
    with pytest.raises(InputError, match="fitted for another model"):
        LLM(files["base"]).check(TRUE, context=DOCUMENTS, probe=tmp_path)


def test_drafts_and_reused_prefixes_save_work_and_change_no_token(files):
    fast, slow = LLM(files["llama"]), LLM(files["llama"], speculation=False, prefix_memory=0)
    requests = [Request(f"Question {number}?", context=CONTEXT * 8) for number in range(4)]
    # Drafts are accepted only where the text repeats, as this random model's does under AdaCAD.
    ask = {"method": "adacad", "max_tokens": 60, "ignore_eos": True}
    for request in requests:
        assert fast.generate(request, **ask).token_ids == slow.generate(request, **ask).token_ids
    assert fast.stats.drafts_accepted > 0
    assert fast.stats.passes < slow.stats.passes
    assert fast.stats.tokens_fed < slow.stats.tokens_fed * 0.7

    ask["method"] = "auto"
    for request in requests:
        assert fast.generate(request, **ask).token_ids == slow.generate(request, **ask).token_ids


@pytest.mark.parametrize("family", ["llama", "sliding", "hybrid"])
@pytest.mark.parametrize("limits", [{"max_batch": 400}, {"kv_memory": "150kB"}])
def test_a_load_beyond_the_sequences_or_the_memory_waits_its_turn(files, family, limits):
    converted = files.families[family]
    requests = [Request(prompt=f"Mills, {n} or so", contrast_prompt=f"{n}") for n in range(140)]
    requests += [Request(prompt="Mills, or so", contrast_prompt="so", beams=2)]
    ask = {"max_tokens": 4, "ignore_eos": True}
    crowded = LLM(converted.file, max_step_tokens=100_000, **limits)
    answers = crowded.generate(requests, **ask)
    assert [answer.error for answer in answers] == [None] * len(requests)
    expected = LLM(converted.folder, device="cpu").generate(requests[::20], **ask)
    assert [answer.token_ids for answer in answers[::20]] == [answer.token_ids for answer in expected]
    assert crowded.stats.kv_bytes == 0


def test_a_request_beyond_the_window_or_the_budget_is_refused_and_the_next_one_runs(files):
    llm = LLM(files["model"], kv_memory="300kB")
    with pytest.raises(InputError, match="window"):
        llm.generate(prompt="x" * 3000)
    with pytest.raises(InputError, match="KV memory"):
        llm.generate(prompt="x" * 1500)
    assert len(llm.generate(**ASK).token_ids) == 16


@pytest.mark.parametrize("family", adapter.AS_THEY_ARE + adapter.REORDERED)
def test_a_converted_adapter_gives_what_peft_gives(files, family, tmp_path):
    converted = files.families[family]
    base = tiny.save(tmp_path / "base", tiny.perturbed(converted.model, scale=0.3))
    scope = "qv" if family == "qwen3moe" else "all"
    extract(base, converted.folder, tmp_path / "adapter", rank=4, scope=scope, progress=False)
    peft = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(converted.folder, attn_implementation="eager"),
        tmp_path / "adapter",
    )
    llm, tokens = LLM(converted.file), tiny.byte_tokenizer().encode(CONTEXT)
    llm.prepare(f"lgcd:adapter={tmp_path / 'adapter'}")  # which checks that it was made for these weights

    logits = logits_with_adapter(llm, tmp_path / "adapter", tokens)
    with_adapter, without = (ref.run(model, tokens).logits[0] for model in (peft, converted.model))
    # llama.cpp looks GELU up in a table of 16-bit numbers.
    torch.testing.assert_close(logits, with_adapter, atol=0.03, rtol=0)
    assert (with_adapter - without).abs().max() > 0.3


def logits_with_adapter(llm, folder, tokens):
    (model,) = models_of(llm)
    cache = model.runner.new_cache(variant=model.load_adapter(folder, read_record(folder)))
    assert cache.reserve(len(tokens))
    return model.runner.run([Feed(cache, tokens, logits=len(tokens))])[0].logits


@pytest.mark.parametrize("name", ["f16", "bf16", "split"])
def test_an_adapter_is_checked_against_any_file_of_floats(kit, files, name):
    file = next(files.root.glob(f"{name}*.gguf"))
    assert LLM(file).generate(method=kit.spec("lgcd:adapter={adapter}"), **ASK).gate_rate is not None


def test_an_adapter_for_other_weights_is_refused(kit, files):
    spec = kit.spec("lgcd:adapter={adapter}")
    with pytest.raises(InputError, match="extracted for another model"):
        LLM(files["base"]).generate(method=spec, **ASK)
    with pytest.raises(InputError, match="does not fit this model"):
        LLM(files["qwen2"]).generate(method=f"{spec},verify=false", **ASK)
    with pytest.raises(InputError, match=r"cannot be converted .* architecture is lfm2"):
        LLM(files["hybrid"]).generate(method=spec, **ASK)
    quantised = LLM(files["q8_0"])
    with pytest.raises(InputError, match=r"is quantised.*verify=false"):
        quantised.generate(method=spec, **ASK)
    assert quantised.generate(method=f"{spec},verify=false", **ASK).gate_rate is not None
