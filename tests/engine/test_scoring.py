"""The score of given text."""

import pytest
import reference as ref
import tiny
import torch
from cases import CONTEXT, QUESTION, SCORING_SPECS, qa_prompt, references

from counterpoint import LLM, InputError, PromptTooLongError, Request

CHOICES = [" yes", " to the north sea", "."]


def encode(kit, text):
    return kit.tokenizer.encode(text, add_special_tokens=False)


def likelihood(model, prompt, continuation):
    labels = torch.tensor([[-100] * len(prompt) + continuation])
    return -float(ref.run(model, prompt + continuation, labels=labels).loss) * len(continuation)


@pytest.mark.parametrize("mask_floor", [None, -20])
@pytest.mark.parametrize("spec", [spec for spec in SCORING_SPECS if "adaptive" not in spec])
def test_scores_equal_the_reference(kit, llm, spec, mask_floor):
    found = llm.score(QUESTION, CHOICES, context=CONTEXT, method=kit.spec(spec), mask_floor=mask_floor)
    expected = [ref.score(references(kit)[spec], encode(kit, text), mask_floor) for text in CHOICES]
    assert found == pytest.approx(expected, abs=2e-3)
    assert llm.stats.kv_bytes == 0


def test_the_adaptive_threshold_starts_from_the_prompts_confidences(kit, llm):
    prompt = kit.tokenizer.encode(qa_prompt())
    history = ref.run(kit.model, prompt).logits[0, :-1].softmax(-1).amax(-1).tolist()
    views = [ref.view(model, prompt) for model in (kit.model, kit.adapted_back)]

    def expected(history):
        return [
            ref.score(ref.lgcd(*views, "adaptive", history=history), encode(kit, text)) for text in CHOICES
        ]

    method = kit.spec("lgcd:adapter={adapter},threshold=adaptive")
    found = llm.score(Request(prompt=qa_prompt()), CHOICES, method=method)
    assert found == pytest.approx(expected(history), abs=2e-3)
    assert found != pytest.approx(expected([]), abs=0.1)


@pytest.mark.parametrize("runner", ["packed", "stock"])
def test_plain_is_the_models_likelihood_even_with_a_padded_head_and_long_text(kit, runner):
    model = tiny.random_model(vocab_size=320)
    llm = LLM(model, kit.tokenizer, runner=runner, max_step_tokens=100)
    texts = [" short", " long" * 150, " also long" * 30, *(f" {number}" for number in range(40))]
    expected = [likelihood(model, kit.tokenizer.encode("Go:"), encode(kit, text)) for text in texts]
    assert llm.score(Request(prompt="Go:"), texts) == pytest.approx(expected, rel=1e-4)


def test_the_prompt_is_computed_once_and_the_choices_in_one_pass(kit):
    llm = LLM(kit.folder, device="cpu")
    llm.score(Request(prompt="x" * 200, contrast_prompt="z" * 100), CHOICES)
    choice_tokens = sum(len(encode(kit, text)) for text in CHOICES)
    assert (llm.stats.passes, llm.stats.tokens_fed) == (2, 300 + 2 * choice_tokens)


def test_joins_are_handled_as_lm_eval_does(kit, llm):
    def score(prompt, text):
        return llm.score(Request(prompt=prompt), [text])[0]

    assert score("Say: ", "the end") == score("Say:", " the end")
    assert score("", "abc") == pytest.approx(likelihood(kit.model, [tiny.BOS], encode(kit, "abc")), abs=1e-3)
    assert score("a", "") == 0
    # "i" and "n" merge. The prompt keeps its own tokens, and the continuation is what lies beyond them.
    expected = likelihood(kit.model, kit.tokenizer.encode("xi"), encode(kit, "zz"))
    assert score("xi", "nzz") == pytest.approx(expected, abs=1e-3)
    with pytest.raises(InputError, match="merges into the prompt's last token"):
        score("xi", "n")


def test_a_chat_prompt_with_a_context(kit, chat_llm):
    turn = "<s><|turn|>user\n{}Why?<|end|><|turn|>assistant"
    context = "So. \nUsing only the references listed above, answer the following question: \n"
    rule = ref.adacad(*(ref.view(kit.model, encode(kit, turn.format(text))) for text in (context, "")))
    expected = ref.score(rule, encode(kit, "\nYes"))
    assert chat_llm.score("Why?", ["Yes"], context="So.") == pytest.approx([expected], abs=1e-3)


def test_a_continuation_must_fit_the_window(kit):
    llm = LLM(kit.folder, device="cpu", max_model_len=200)
    assert llm.score(Request(prompt="x" * 99), ["z" * 101])[0] < 0
    with pytest.raises(PromptTooLongError, match="100 tokens and 101 more must follow"):
        llm.score(Request(prompt="x" * 99), ["z" * 102])
    assert llm.score(QUESTION, ["z" * 60], context="x" * 500, truncate=True)[0] < 0


@pytest.mark.parametrize(
    ("continuations", "arguments", "message"),
    [
        (" yes", {}, "list of strings"),
        (CHOICES, {"method": "contrastive-search"}, "gives no scores"),
        (CHOICES, {"temperature": 0.7}, "not to scoring"),
        (CHOICES, {"mask_floor": 20}, "log-probability"),
    ],
)
def test_what_cannot_be_scored_is_refused(llm, continuations, arguments, message):
    with pytest.raises(InputError, match=message):
        llm.score("Why?", continuations, **arguments)
