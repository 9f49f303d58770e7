"""Pieces of text: whole characters, stop strings and reasoning."""

import functools

import pytest
import tiny
from branches import branch_texts
from cases import Recite, recite
from hypothesis import given
from hypothesis import strategies as st

from counterpoint import LLM, CounterpointWarning, Request

MAKERS = [tiny.byte_tokenizer, tiny.sentencepiece_tokenizer]
THINKING = tiny.CHAT_TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
OPENS_THINKING = tiny.CHAT_TEMPLATE + "<think>\n{# </think> #}"


@functools.cache
def make_llm(make=tiny.byte_tokenizer, template=None, tags=False):
    tokenizer = make(template)
    if tags:
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    return LLM(tiny.random_model("gpt2", vocab_size=len(tokenizer)), tokenizer)


def streamed(llm, text, **arguments):
    """The pieces of a recited text, after checking that they add up to the unstreamed result."""
    arguments |= {"method": recite(llm.tokenizer, text), "trace": True}
    pieces, whole = list(llm.stream(**arguments)), llm.generate(**arguments)
    assert pieces[-1].completion == whole
    assert all(piece.completion is None for piece in pieces[:-1])
    assert "".join(pieces) == "".join(piece.text for piece in pieces) == whole.text
    assert "".join(piece.reasoning for piece in pieces) == (whole.reasoning or "")
    assert [step for piece in pieces for step in piece.trace] == whole.trace
    return pieces


@pytest.mark.parametrize("make", MAKERS)
def test_korean_and_emoji_come_in_whole_characters(make):
    text = " 서울은 한국의 수도 👩‍👩‍👧 a , don 't."
    pieces = streamed(make_llm(make), text, prompt="a")
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= 2


@pytest.mark.parametrize("make", MAKERS)
def test_a_character_cut_off_by_the_limit_is_left_out(make):
    assert "".join(streamed(make_llm(make), " 서울", prompt="a", max_tokens=6)) == " 서"


@given(st.text("ab한", max_size=10), st.lists(st.text("ab한", min_size=1, max_size=3), max_size=2))
def test_no_part_of_a_stop_string_is_streamed(text, stops):
    ends = [end for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)]
    expected = text[: min(text.index(stop) for stop in stops if stop in text[: ends[0]])] if ends else text
    assert "".join(streamed(make_llm(), text, prompt="a", stop=stops)) == expected


def test_text_held_for_a_stop_string_is_given_at_the_limit():
    done = streamed(make_llm(), "xx##", prompt="a", stop="###", max_tokens=4)[-1].completion
    assert (done.text, done.finish_reason) == ("xx##", "length")


def test_a_stop_string_waits_for_min_tokens():
    done = streamed(make_llm(), "\nxy\nz", prompt="a", stop="\n", min_tokens=1)[-1].completion
    assert (done.text, done.finish_reason, len(done.token_ids)) == ("\nxy", "stop", 4)


def test_stop_strings_end_beams():
    llm = make_llm()
    pieces = streamed(llm, "xy##z", prompt="a", stop="##", beams=2, length_penalty=0)
    assert pieces == ["xy"]


def test_an_ignored_eos_is_not_printed():
    llm = make_llm()
    x = llm.tokenizer.convert_tokens_to_ids("x")
    assert (
        llm.generate(prompt="a", method=Recite((x, tiny.EOS, x)), ignore_eos=True, max_tokens=3).text == "xx"
    )


@pytest.mark.parametrize("tags", [False, True])
@pytest.mark.parametrize(
    ("template", "written", "reasoning", "answer"),
    [
        (THINKING, "<think>\nHm. Stop.\n</think>\n\nParis. Stop.", "Hm. Stop.", "Paris. "),
        (THINKING, "<think>a < b", "a < b", ""),
        (THINKING, "<b>Paris</b> <think>", None, "<b>Paris</b> <think>"),
        (OPENS_THINKING, "Hm.</think> Paris", "Hm.", "Paris"),
        (tiny.CHAT_TEMPLATE, "<think>a</think>", None, "<think>a</think>"),
    ],
)
def test_reasoning_is_returned_apart(template, written, reasoning, answer, tags):
    llm = make_llm(template=template, tags=tags)
    done = streamed(llm, written, question="Why?", stop="Stop")[-1].completion
    assert (done.reasoning, done.text) == (reasoning, answer)


def test_a_model_that_cannot_stop_thinking_says_so():
    llm = make_llm(template=OPENS_THINKING)
    asked = {"method": recite(llm.tokenizer, "Hm.</think>Paris")}
    with pytest.warns(CounterpointWarning, match="cannot switch that off"):
        done = llm.generate("Why?", **asked, chat_template_kwargs={"enable_thinking": False})
    assert (done.reasoning, done.text, len(done.notes)) == ("Hm.", "Paris", 1)
    with pytest.warns(CounterpointWarning, match="cannot switch that off"):
        llm.generate("Why?", context="So.", method="adacad", max_tokens=4)
    assert llm.generate("Why?", **asked).notes == ()


@pytest.mark.parametrize(
    ("opening", "skip"),
    [
        ("<think>", "</think>"),
        ("{{ '<think>\\n' }}", "</think>\n\n"),
        ("{# <|channel|>analysis<|message|> #}<|start|>assistant", "<|channel|>final<|message|>"),
    ],
)
def test_an_answer_is_scored_and_checked_where_an_answer_stands(opening, skip):
    llm, closed = (
        make_llm(template=tiny.CHAT_TEMPLATE + end) for end in (opening, opening + f"{{{{ {skip!r} }}}}")
    )
    prompt = closed.tokenizer.apply_chat_template(
        [{"role": "user", "content": "Why?"}], tokenize=False, add_generation_prompt=True
    )
    assert llm.score(Request("Why?"), ["Yes"]) == pytest.approx(llm.score(Request(prompt=prompt), ["Yes"]))
    asked = {"context": "The mill closed in 1902.", "question": "When?"}
    assert llm.check("It closed in 1920.", **asked) == closed.check("It closed in 1920.", **asked)


def test_thinking_is_off_by_default_only_for_context_methods():
    llm = make_llm(template=THINKING)

    def switched_off(**arguments):
        return [text.endswith("</think>") for text in branch_texts(llm, "Why?", context="So.", **arguments)]

    assert switched_off() == [True, True]
    assert switched_off(chat_template_kwargs={"enable_thinking": True}) == [False, False]
    assert switched_off(method="plain") == [False]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("<|end|>", "ab", "stop"),
        ("b<|end|>", "a", "stop"),
        ("<|end|>!", "ab", "stop"),
        ("<|end|>!<|turn|>", "ab", "stop"),
        (["<|turn|>", "d"], "ab!", "stop"),
        # The start of a stop string, or a part of a token's spelling, stays unseen and stops nothing.
        ("<|end|>?", "ab!cd", "length"),
        (["end", "|"], "ab!cd", "length"),
    ],
)
def test_a_stop_string_can_name_special_tokens(make, stop, text, reason):
    llm = make_llm(make)
    ids = llm.tokenizer.convert_tokens_to_ids(["a", "b", "<|end|>", "!", "<|turn|>", "c", "d"])
    pieces = list(llm.stream(prompt="a", method=Recite(tuple(ids)), stop=stop, max_tokens=len(ids)))
    assert ("".join(pieces), pieces[-1].completion.finish_reason) == (text, reason)


def test_a_special_token_stops_where_it_is_spelled_out_but_not_in_reasoning():
    llm = make_llm(template=THINKING)
    spelled = [*llm.tokenizer.encode("a<|e"), *llm.tokenizer.encode("nd|>b")]
    assert llm.generate(prompt="a", method=Recite(tuple(spelled)), stop="<|end|>").text == "a"
    done = streamed(llm, "<think>a<|end|>b</think>c<|end|>d", question="?", stop="<|end|>")[-1].completion
    assert (done.reasoning, done.text) == ("ab", "c")
