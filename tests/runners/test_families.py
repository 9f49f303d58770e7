"""Each model family against the cacheless reference, with prompts longer than any sliding window."""

import copy
import functools
import math
from pathlib import Path

import families
import pytest
import reference as ref
import tiny
import torch
from cases import recite
from families import FAMILIES, LLAMA, SIZES
from internals import runner_of
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from counterpoint import LLM, CounterpointWarning, InputError, Request
from counterpoint.extraction.scopes import layers_in_scope
from counterpoint.models.adapter_folder import Factors
from counterpoint.runners.base import Feed
from counterpoint.runners.transformers import attention, attention_in_place, selection, self_test
from counterpoint.runners.transformers.adapter import Adapter
from counterpoint.runners.transformers.fused import FusedDecoder
from counterpoint.runners.transformers.hybrid import HybridRunner
from counterpoint.runners.transformers.linear import weight_and_bias

PROMPT, BARE = "A long river runs north past the old mill, and then on to the sea.", "And then on to"
TOKENIZER = tiny.byte_tokenizer()
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "factor": 4.0}


def reference_rule(model, view=ref.view):
    """AdaCAD by the model's uncached passes, each of which is made once."""
    rule = ref.adacad(view(model, TOKENIZER.encode(PROMPT)), view(model, TOKENIZER.encode(BARE)))
    remembered = functools.cache(lambda written: rule(list(written)))
    return lambda written: remembered(tuple(written))


def check_model(model, llm, rule=None):
    rule = rule or reference_rule(model)
    ask = {"prompt": PROMPT, "contrast_prompt": BARE, "method": "adacad", "ignore_eos": True, "logprobs": 5}
    greedy, beams = llm.generate([Request(max_tokens=14, **ask), Request(max_tokens=4, beams=2, **ask)])
    ref.assert_follows(greedy, rule)
    assert beams.token_ids == ref.beam_search(rule, 2, 4)
    assert llm.stats.kv_bytes == 0


def each_family(slow=False):
    marks = {True: pytest.mark.slow, False: ()}
    rows = [pytest.param(name, marks=marks[slow or row.slow]) for name, row in FAMILIES.items()]
    return pytest.mark.parametrize("family", rows)


def test_the_docs_table_is_that_of_the_tests():
    assert families.PAGE.read_text(encoding="utf-8") == families.page(), "Run `make reference`."


@pytest.mark.slow
def test_every_packed_family_is_tested():
    models = [tiny.random_model(name) for name, row in FAMILIES.items() if row.runner == "packed"]
    assert {model.config.get_text_config().model_type for model in models} == selection.PACKED_FAMILIES


@each_family()
def test_family(family, tmp_path):
    model = tiny.random_model(family)
    rule, choices = reference_rule(model), [" x", " a longer choice of many tokens"]
    expected = [ref.score(rule, TOKENIZER.encode(text, add_special_tokens=False)) for text in choices]
    for chunk in (5, 19, 1024):
        llm = LLM(model, TOKENIZER, max_step_tokens=chunk)
        assert llm.runner.name == FAMILIES[family].runner, llm.runner.reason
        assert isinstance(runner_of(llm), HybridRunner) == (FAMILIES[family].path == "hybrid")
        assert ("no cache" in llm.runner.reason) == (family == "openai-gpt")
        check_model(model, llm, rule)
        scores = llm.score(Request(prompt=PROMPT, contrast_prompt=BARE), choices)
        assert scores == pytest.approx(expected, abs=5e-3)

    # From a folder the weights are ours to fuse and repack.
    llm = LLM(tiny.save(tmp_path, model), TOKENIZER, device="cpu", max_step_tokens=30)
    prompt = TOKENIZER.encode(PROMPT)
    dola, search = llm.generate(
        [Request(method='dola:layers="0,1"', logprobs=3), Request(method="contrastive-search")],
        prompt=PROMPT,
        max_tokens=5,
        ignore_eos=True,
    )
    ref.assert_follows(dola, ref.dola(model, prompt, [0, 1]))
    ref.assert_follows(search, ref.contrastive_search(model, prompt))
    assert ("fused" in llm.runner.reason) == (FAMILIES[family].path == "fused")
    assert llm.runner.name == FAMILIES[family].runner, llm.runner.reason
    check_model(model, llm, rule)


@each_family(slow=True)
def test_an_extracted_adapter_applies_in_full_in_each_scope(family):
    model, scopes = tiny.random_model(family), []
    runner, tokens = runner_of(LLM(model, TOKENIZER)), TOKENIZER.encode(BARE)
    for scope in ("ffn", "qv", "all"):
        try:
            names = layers_in_scope(model, scope, family)
        except InputError:
            continue
        scopes.append(scope)
        changed, factors = copy.deepcopy(model), {}
        for name in names:
            weight = weight_and_bias(changed.get_submodule(name))[0].data
            factors[name] = Factors(torch.randn(2, weight.shape[1]) / 4, torch.randn(len(weight), 2) / 4)
            weight += factors[name].up @ factors[name].down
        variants = [None, *2 * [Adapter(model, factors, Path(family))]]
        with torch.inference_mode():
            caches = [runner.new_cache() for _ in variants]
            for part in (tokens[:-1], tokens[-1:]):
                assert all(cache.reserve(len(tokens)) for cache in caches)
                pairs = zip(caches, variants, strict=True)
                outputs = runner.run([Feed(cache, part, 1, variant=variant) for cache, variant in pairs])
        for output, module in zip(outputs, (model, changed, changed), strict=True):
            expected = ref.run(module, tokens).logits[0, -1:]
            torch.testing.assert_close(output.logits, expected, atol=5e-3, rtol=0)
    assert " ".join(scopes) == FAMILIES[family].scopes


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "llama4_text"])
def test_a_branch_can_borrow_the_cache_of_any_kind_of_attention(family, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SCORES", 500)  # so that scores are written out in several steps
    model, tokens = tiny.random_model(family), TOKENIZER.encode(PROMPT)
    runner = runner_of(LLM(model, TOKENIZER, runner="packed"))
    with torch.inference_mode():
        cache = runner.new_cache()
        cache.reserve(len(tokens))
        runner.run([Feed(cache, tokens)])
        (output,) = runner.run([Feed(cache, tokens[-20:], 20, borrowed_from=len(tokens) - 20)])
    torch.testing.assert_close(output.logits, ref.run(model, tokens).logits[0, -20:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hybrid_reads_prompts_in_chunks_and_advances_all_branches_in_one_pass(dtype):
    llm = LLM(tiny.random_model("qwen3_5").to(dtype), TOKENIZER, max_step_tokens=64)
    requests = [Request(prompt=PROMPT[start:], contrast_prompt=BARE[start:]) for start in range(4)]
    done = llm.generate(requests, max_tokens=10, ignore_eos=True)
    prompt_tokens = llm.stats.tokens_fed - 2 * 4 * 9
    assert llm.stats.passes <= math.ceil(prompt_tokens / (64 - 2 * 4)) + 10
    assert sum(completion.usage.prompt_tokens for completion in done) < prompt_tokens < 300


@pytest.mark.parametrize("runner", ["packed", "stock"])
@pytest.mark.parametrize("chunk", [9, 1024])
def test_long_rope_with_one_branch_on_each_side_of_its_switch(runner, chunk, tmp_path):
    # The bare branch crosses the switch while it is being written.
    rope = LONG_ROPE | {"rope_theta": 100.0, "original_max_position_embeddings": 20}
    model = tiny.random_model("phi3", rope_parameters=rope, original_max_position_embeddings=20)
    check_model(model, LLM(model, TOKENIZER, runner=runner, max_step_tokens=chunk))
    llama = tiny.random_model(rope_parameters=rope)
    check_model(llama, LLM(tiny.save(tmp_path, llama), runner=runner, max_step_tokens=chunk, device="cpu"))


def test_the_text_side_of_a_multimodal_checkpoint(tmp_path):
    model = tiny.random_model("gemma3")
    llm = LLM(tiny.save(tmp_path / "model", model), TOKENIZER, device="cpu")
    assert llm.runner.name == "packed", llm.runner.reason
    check_model(model, llm)

    base = tiny.perturbed(model, rank=4, only="mlp.down_proj")
    method = f"lgcd:base={tiny.save(tmp_path / 'base', base)},rank=4"
    views = (ref.view(module, TOKENIZER.encode(PROMPT)) for module in (model, base))
    ref.assert_follows(llm.generate(prompt=PROMPT, method=method, max_tokens=5, logprobs=5), ref.lgcd(*views))


def test_an_encoder_decoder_model():
    sizes = {
        "d_model": 32,
        "d_ff": 48,
        "d_kv": 8,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    }
    model = tiny.randomise(AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", **tiny.IDS, **sizes)))

    llm = LLM(model, TOKENIZER)
    assert str(llm.runner) == "stock (the model has an encoder; the model runs with its own cache)"
    rule = reference_rule(model, ref.encoder_view)
    check_model(model, llm, rule)
    expected = ref.score(rule, TOKENIZER.encode("yes", add_special_tokens=False))
    assert llm.score(Request(prompt=PROMPT, contrast_prompt=BARE), ["yes"]) == pytest.approx(
        [expected], abs=1e-3
    )
    asked = {"prompt": "Say <yes>", "context_between": [("<", ">")], "method": recite(TOKENIZER, "yes")}
    whole, bare = (llm.score(Request(prompt=text), ["yes"])[0] for text in ("Say <yes>", "Say <>"))
    assert llm.generate(**asked, cite=True).citations[0].dependence == pytest.approx(whole - bare, abs=1e-3)
    for method in ("dola", "contrastive-search", "lgcd:adapter=anywhere"):
        with pytest.raises(InputError, match="has an encoder"):
            llm.generate(prompt=PROMPT, method=method)


def test_a_model_whose_packed_logits_differ_goes_to_the_stock_runner(monkeypatch):
    right = attention_in_place.attend
    monkeypatch.setattr(attention_in_place, "attend", lambda *arguments: right(*arguments) * 1.05)
    model = tiny.random_model()
    with pytest.warns(CounterpointWarning, match="stock runner is used: on the packed runner its logits"):
        llm = LLM(model, TOKENIZER)
    assert llm.runner.name == "stock"
    assert "on the packed runner its logits were off by" in llm.runner.reason
    check_model(model, llm)


@pytest.mark.parametrize("runner", ["auto", "packed"])
def test_a_fused_pass_whose_logits_differ_is_replaced_with_a_warning(kit, untuned, monkeypatch, runner):
    right, failure = FusedDecoder.__call__, "on the fused pass its logits were off by"
    monkeypatch.setattr(FusedDecoder, "__call__", lambda *arguments: right(*arguments) * 1.05)
    with pytest.warns(CounterpointWarning, match=f"own forward pass is used: {failure}"):
        llm = LLM(kit.folder, device="cpu", runner=runner)
    assert (llm.runner.name, failure in llm.runner.reason) == ("packed", True)
    assert llm.generate(PROMPT, max_tokens=4) == untuned.generate(PROMPT, max_tokens=4)


def test_one_warning_and_the_reason_name_every_path_that_failed(kit, monkeypatch):
    right = attention_in_place.attend
    monkeypatch.setattr(attention_in_place, "attend", lambda *arguments: right(*arguments) * 1.05)
    with pytest.warns(CounterpointWarning) as warned:
        llm = LLM(kit.folder, device="cpu")
    (warning,) = warned
    for text in (str(warning.message), llm.runner.reason):
        assert "on the fused pass" in text
        assert "on the packed runner" in text


@pytest.mark.filterwarnings("error::counterpoint.CounterpointWarning")
def test_a_family_that_is_not_listed_goes_to_the_stock_runner_with_no_warning():
    assert LLM(tiny.random_model("bloom"), TOKENIZER).runner.name == "stock"


def test_the_packed_runner_is_given_or_refused_but_never_swapped():
    with pytest.raises(InputError, match=r"packed runner cannot take this model: .* not tested with Bloom"):
        LLM(tiny.random_model("bloom"), TOKENIZER, runner="packed")


def test_a_decoder_whose_positions_do_not_start_at_zero():
    model = tiny.random_model("roberta", **SIZES, intermediate_size=48, is_decoder=True, pad_token_id=3)
    check_model(model, LLM(model, TOKENIZER))


@pytest.mark.parametrize(("family", "limit"), [("doge", "keep_window_size"), ("moshi", "sliding_window")])
def test_a_model_that_drops_keys_by_its_own_rule_equals_generate(family, limit):
    model = tiny.random_model(family, **LLAMA, **{limit: 12}, ffn_dim=48)
    prompt = torch.tensor([TOKENIZER.encode(PROMPT)])
    expected = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
    whole, start = (model(input_ids=prompt[:, :size]).logits[:, :3] for size in (6, 3))
    if not torch.allclose(whole, start, atol=1e-3):  # Moshi sees later tokens in transformers 5.17
        with pytest.raises(InputError, match="left to right"):
            LLM(model, TOKENIZER)
        return
    found = LLM(model, TOKENIZER, max_step_tokens=19).generate(prompt=PROMPT, max_tokens=12)
    assert found.token_ids == expected.tolist()


def test_a_recurrent_model_in_half_precision_is_never_fed_in_chunks(monkeypatch):
    monkeypatch.setattr(self_test, "_relative_error", lambda *_: 0.05)
    assert "a token at a time" in LLM(tiny.random_model("mamba").bfloat16(), TOKENIZER).runner.reason


def test_a_model_that_reads_both_ways_is_refused():
    with pytest.raises(InputError, match="cannot write text from left to right"):
        LLM(tiny.random_model("bert", **SIZES, intermediate_size=48), TOKENIZER)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("runner", ["packed", "stock"])
def test_half_precision_stays_finite_and_close(kit, llm, dtype, runner):
    half = LLM(kit.folder, dtype=dtype, device="cpu", runner=runner)
    assert "no cache" not in half.runner.reason
    for spec in ("adacad", "cd:amateur={amateur}", "lgcd:adapter={adapter}"):
        request = Request(prompt=PROMPT, contrast_prompt=BARE, method=kit.spec(spec))
        completion = half.generate(request, max_tokens=8, trace=True, logprobs=0)
        assert all(math.isfinite(step.divergence) for step in completion.trace)
        assert all(math.isfinite(entry.contrasted) for entry in completion.logprobs)
        assert half.score(request, [" the sea"]) == pytest.approx(llm.score(request, [" the sea"]), rel=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("runner", ["packed", "paged", "stock"])
@pytest.mark.parametrize("shared", [False, True], ids=["alone", "shared cache"])
@torch.inference_mode()
def test_half_precision_is_as_exact_as_transformers_own(tmp_path, dtype, runner, shared):
    """Keys with a large common part, as real models have, make scores that are large and close together."""
    model = tiny.random_model(attention_bias=True, num_hidden_layers=1, rope_theta=1e12)
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.bias.view(-1, 8)[:, 3] = 40
        projection.weight.view(-1, 8, 32)[:, 3] = 0
    folder = tiny.save(tmp_path, model.to(dtype))
    tokens, cut = TOKENIZER.encode(PROMPT * 2), -12
    exact, theirs = (
        ref.run(AutoModelForCausalLM.from_pretrained(folder, dtype=kind), tokens).logits[0, cut:].float()
        for kind in (torch.float32, dtype)
    )

    half = runner_of(LLM(folder, dtype=dtype, device="cpu", runner=runner, kv_memory="4MB"))
    cache = half.new_cache()
    cache.reserve(len(tokens[:cut]))
    half.run([Feed(cache, tokens[:cut])])
    cache = cache.fork(cache.length) if shared else cache
    cache.reserve(len(tokens))
    ours = torch.cat([half.run([Feed(cache, [token], logits=1)])[0].logits for token in tokens[cut:]])
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


def test_a_loaded_model_is_left_as_it_was(kit):
    model = copy.deepcopy(kit.model)
    before = ref.run(model, [5, 6, 7]).logits
    llm = LLM(model, TOKENIZER)
    with llm.stream(prompt=PROMPT, method=kit.spec("lgcd:base={base}")) as stream:
        next(stream)
        assert torch.equal(ref.run(model, [5, 6, 7]).logits, before)
    assert model.state_dict().keys() == kit.model.state_dict().keys()


@pytest.mark.parametrize("device_map", ["auto", "cpu", "offloaded", "offloaded embeddings"])
def test_a_device_map(kit, llm, device_map):
    if device_map.startswith("offloaded"):
        embeddings = {"model.embed_tokens": "disk"} if "embeddings" in device_map else {}
        device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
        device_map |= {f"model.layers.{index}": "disk" if index % 2 else "cpu" for index in range(4)}
        device_map |= embeddings
    spread = LLM(kit.folder, device_map=device_map, dtype="float32")
    assert spread.runner.name == "packed", spread.runner.reason
    for spec in ("adacad", "lgcd:adapter={adapter}"):
        request = Request(prompt=PROMPT, contrast_prompt=BARE, method=kit.spec(spec), max_tokens=8)
        assert spread.generate(request).token_ids == llm.generate(request).token_ids
