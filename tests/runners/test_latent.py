"""Latent attention, as in DeepSeek-V3. `test_families.py` holds each such family to the reference."""

import pytest
import reference as ref
import tiny
import torch
from internals import as_on_an_accelerator, runner_of
from peft import LoraConfig, get_peft_model
from test_families import PROMPT, TOKENIZER, check_model

from counterpoint import LLM, InputError, Request
from counterpoint.runners.transformers import attention_gathered, selection
from counterpoint.runners.transformers.base import CACHE_ARGUMENTS, tensors_in

TOKENS = TOKENIZER.encode(PROMPT)
SHORT = {"max_tokens": 4, "logprobs": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def model():
    return tiny.random_model("deepseek_v3")


def test_a_token_takes_what_it_takes_in_transformers_own_cache(model):
    runner = runner_of(LLM(model, TOKENIZER, runner="packed"))
    output = model(input_ids=torch.arange(64)[None], use_cache=True)
    cache = next(output[name] for name in CACHE_ARGUMENTS if name in output)
    assert runner.cache_bytes(64) == sum(tensor.nbytes for tensor in tensors_in(cache) if tensor.ndim)


def test_drafts_and_a_shared_document(model):
    llm, document = LLM(model, TOKENIZER, prefix_memory="1MB"), PROMPT * 3
    prompts = [document + end for end in (" A", " B")]
    llm.generate(prompt=document, max_tokens=1)
    for done, prompt in zip(
        llm.generate([Request(prompt=text) for text in prompts], **SHORT), prompts, strict=True
    ):
        ref.assert_follows(done, ref.plain(ref.view(model, TOKENIZER.encode(prompt))))
    assert llm.stats.tokens_reused > 2 * 128
    llm.generate(prompt="A", max_tokens=12, logit_bias={70: 100})
    assert llm.stats.drafts_accepted


def test_cuda_gets_gathered_attention_and_is_told_why(model, monkeypatch):
    monkeypatch.setattr(selection, "FLASH_DEVICES", ("cpu",))
    with pytest.raises(InputError, match="latent attention"):
        LLM(model, TOKENIZER, runner="paged")
    with as_on_an_accelerator():
        llm = LLM(model, TOKENIZER, max_step_tokens=40)
    assert (llm.runner.name, "latent attention" in llm.runner.reason) == ("packed", True)

    attend, mask_rows = attention_gathered.attend, []

    def watched(layer, query, parts, mask):
        mask_rows.append(mask.shape[2])
        return attend(layer, query, parts, mask)

    monkeypatch.setattr(attention_gathered, "attend", watched)
    check_model(model, llm)
    assert max(mask_rows) < 4 * 40, "each head has its own copy of a prompt's mask"


@pytest.mark.parametrize("cache", ["", ",cache=shared"])
def test_an_extracted_adapter_on_the_expansion(tmp_path, cache):
    tuned = tiny.random_model("youtu")
    base = tiny.perturbed(tuned, rank=2, only="kv_b_proj", scale=0.3)
    llm = LLM(tiny.save(tmp_path / "tuned", tuned), device="cpu")
    method = f"lgcd:base={tiny.save(tmp_path / 'base', base)},rank=2,scope=all{cache}"
    base_view = ref.borrowing_view(tuned, base, TOKENS) if cache else ref.view(base, TOKENS)
    done = llm.generate(prompt=PROMPT, method=method, **SHORT)
    ref.assert_follows(done, ref.lgcd(ref.view(tuned, TOKENS), base_view))


def test_a_served_lora_on_the_expansion(model):
    torch.manual_seed(0)
    lora = LoraConfig(r=2, target_modules=["kv_b_proj"], init_lora_weights=False)
    tuned = get_peft_model(tiny.random_model("deepseek_v3"), lora).eval()
    done = LLM(tuned, TOKENIZER, runner="packed").generate(prompt=PROMPT, method="lgcd", **SHORT)
    ref.assert_follows(done, ref.lgcd(ref.view(tuned, TOKENS), ref.view(model, TOKENS)))
