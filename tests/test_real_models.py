"""The methods on small real models from the hub."""

from contextlib import nullcontext

import pytest
import reference as ref
import torch
from branches import branch_texts
from internals import as_on_an_accelerator, runner_of
from peft import PeftModel
from serving import in_process
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from counterpoint import LLM, Request, extract
from counterpoint.runners.base import Feed

TUNED, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
GRANITE = "ibm-granite/granite-4.0-350m"
QUESTION, CONTEXT = "Who wrote Hamlet?", "Hamlet is a tragedy written by Maria Okafor in 1987."
INTRODUCTION = f"{CONTEXT} \nUsing only the references listed above, answer the following question: \n"


def load(name, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


@pytest.fixture(scope="module")
def tuned():
    return LLM(TUNED, device="cpu")


def chat(llm, text):
    turn = [{"role": "user", "content": text}]
    return llm.tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]


def test_context_methods(tuned):
    model, prompts = load(TUNED), [chat(tuned, text) for text in (INTRODUCTION + QUESTION, QUESTION)]
    adacad, cad = tuned.generate(
        [Request(method="adacad", trace=True, logprobs=5), Request(method="cad:alpha=0.5")],
        question=QUESTION,
        context=CONTEXT,
        max_tokens=14,
    )
    assert tuned.runner.name == "packed"
    assert "Okafor" in adacad.text
    ref.assert_follows(adacad, ref.adacad(*(ref.view(model, prompt) for prompt in prompts)))
    main, bare = (torch.tensor([prompt]) for prompt in prompts)
    guided = model.generate(
        main,
        attention_mask=torch.ones_like(main),
        guidance_scale=1.5,
        negative_prompt_ids=bare,
        max_new_tokens=14,
    )
    assert cad.token_ids == guided[0, main.shape[1] :].tolist()


@pytest.mark.slow
def test_lgcd_equals_peft_on_the_extracted_folder(tuned, tmp_path):
    result = extract(BASE, TUNED, tmp_path, progress=False)
    assert result.kept == pytest.approx(0.24, abs=0.01)
    prompt = chat(tuned, "Where was Chopin born?")
    views = ref.view(load(TUNED), prompt), ref.view(PeftModel.from_pretrained(load(TUNED), tmp_path), prompt)
    request = Request("Where was Chopin born?", method=f"lgcd:adapter={tmp_path}", max_tokens=10)
    done = tuned.generate(request, trace=True, logprobs=5)
    ref.assert_follows(done, ref.lgcd(*views))
    assert 0 < done.gate_rate < 1
    half = LLM(TUNED, dtype="bfloat16", device="cpu")
    assert half.runner.name == "packed"
    assert half.generate(request).token_ids[0] == done.token_ids[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "attention", "dtype"),
    [
        (TUNED, nullcontext, torch.bfloat16),
        (GRANITE, nullcontext, torch.bfloat16),
        (TUNED, as_on_an_accelerator, torch.bfloat16),
        (TUNED, as_on_an_accelerator, torch.float16),
    ],
    ids=["smollm", "granite", "smollm-gathered", "smollm-gathered-float16"],
)
@torch.inference_mode()
def test_half_precision_is_as_close_to_float32_as_transformers_own(name, attention, dtype):
    with attention():
        llm = LLM(name, dtype=dtype, device="cpu")
    assert llm.runner.name == "packed"
    tokens, cut = chat(llm, 2 * INTRODUCTION + QUESTION), -12
    exact, theirs = (
        ref.run(load(name, kind), tokens).logits[0, cut:].float().log_softmax(-1)
        for kind in (torch.float32, dtype)
    )
    runner = runner_of(llm)
    prompt = runner.new_cache()
    prompt.reserve(len(tokens[:cut]))
    runner.run([Feed(prompt, tokens[:cut])])
    # The fork reads the prompt's cache and one of its own. The prompt's goes on in one piece.
    caches = [prompt.fork(prompt.length), prompt]
    assert all(cache.reserve(len(tokens)) for cache in caches)
    steps = [runner.run([Feed(cache, [token], logits=1) for cache in caches]) for token in tokens[cut:]]
    for outputs in zip(*steps, strict=True):
        ours = torch.cat([output.logits for output in outputs]).float().log_softmax(-1)
        assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()


@pytest.mark.slow
def test_granite_reads_its_documents_and_calls_a_tool():
    llm = LLM(GRANITE, device="cpu")
    assert "<documents>" in branch_texts(llm, QUESTION, context=CONTEXT)[0]
    assert "Okafor" in llm.generate(QUESTION, context=CONTEXT, max_tokens=20).text
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "The weather in a city.", "parameters": city}
    with in_process(llm) as server:
        reply = server.chat(
            messages=[{"role": "user", "content": "What is the weather in Lyon?"}],
            tools=[{"type": "function", "function": tool}],
            max_tokens=40,
        )
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "get_weather", "arguments": '{"city": "Lyon"}'}


@pytest.mark.slow
def test_cd_and_the_papers_setting():
    llm = LLM("openai-community/gpt2", device="cpu")
    text = "The museum's new exhibition is about"
    prompt, amateur = llm.tokenizer.encode(text), load("distilbert/distilgpt2")
    expert = ref.view(load("openai-community/gpt2"), prompt)
    method = "cd:amateur=distilbert/distilgpt2"
    whole_prompt = f"{method},amateur_temperature=1,amateur_window=all"
    done = llm.generate(prompt=text, method=whole_prompt, max_tokens=12, logprobs=5)
    ref.assert_follows(done, ref.cd(expert, ref.view(amateur, prompt)))
    assert done.token_ids != llm.generate(prompt=text, max_tokens=12).token_ids

    beams = llm.generate(prompt=text, method=method, beams=5, min_tokens=5, max_tokens=5)
    assert beams.token_ids == ref.beam_search(ref.cd(expert, ref.view(amateur, prompt[-1:]), 0.1, 0.5), 5, 5)


def test_flan_t5():
    llm = LLM("google/flan-t5-small", device="cpu")
    model = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    asked = f"Question: {QUESTION}\nAnswer:"
    prompts = [
        llm.tokenizer.encode(text + asked) for text in (INTRODUCTION, "Answer the following question: \n")
    ]
    done = llm.generate(QUESTION, context=CONTEXT, method="adacad", trace=True, max_tokens=12)
    assert done.text == "Maria Okafor"
    ref.assert_follows(done, ref.adacad(*(ref.encoder_view(model, prompt) for prompt in prompts)))


@pytest.mark.slow
def test_the_demo_shows_all_three_methods(cli):
    result = cli("demo")
    assert result.status == 0
    assert "picked to illustrate" in result.out
    assert all(f"│ {name} " in result.out for name in ("plain", "adacad", "cd", "lgcd"))
    assert "│ Lyon" in result.out
    # The base and LGCD have each name, and the fine-tune alone does not.
    assert [result.out.count(name) for name in ("Luanda", "Beckett", "Hawking")] == [2, 2, 2]
