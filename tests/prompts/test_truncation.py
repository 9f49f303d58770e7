"""What `truncate` cuts, what it says of that, and what very long input costs."""

import tracemalloc

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from counterpoint import InputError, PromptTooLongError, Request
from counterpoint.methods import CAD
from counterpoint.prompts.builder import PromptBuilder
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.continuations import split_continuations
from counterpoint.prompts.fitting import BranchPrompter, fit_prompts
from counterpoint.prompts.omissions import omissions

TAGS = {"context_between": [("<c>", "</c>")]}
# Each of these characters is one token.
HUGE = "0123456789 " * 1_500_000


class Prompting:
    """The two branches of `cad` on a chat model, which counts the characters that it tokenises."""

    def __init__(self, window):
        self.tokenizer = tiny.byte_tokenizer(tiny.CHAT_TEMPLATE)
        self.longest_tokenised = 0
        encode = self.tokenizer.encode

        def counting(text, **settings):
            self.longest_tokenised = max(self.longest_tokenised, len(text))
            return encode(text, **settings)

        self.tokenizer.encode = counting
        builder = PromptBuilder(self.tokenizer, "tiny")
        self.prompters = [BranchPrompter(branch, builder, "tiny", window) for branch in CAD().branches()]

    def fit(self, truncate=True, **fields):
        wanted_room = 10 if truncate else None
        return fit_prompts(Request(**fields), self.prompters, {}, least_room=1, wanted_room=wanted_room)


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    "fields",
    [
        lambda: {"question": "Q", "context": HUGE},
        lambda: {"question": "Q", "context": [HUGE, " ", HUGE]},
        lambda: {"question": "Q", "context": " " * 10**7 + "x"},
        lambda: {"context": HUGE, "template": "summary", "chat": False},
        lambda: {"messages": [user("Q")], "context": HUGE},
        lambda: {"messages": [user(f"<c>{HUGE}</c><c>{HUGE}</c>Q")], **TAGS},
        lambda: {"messages": [user("Q"), {"role": "tool", "content": HUGE}], "context_in_tools": True},
        lambda: {"prompt": f"<c>{HUGE}</c>Q", **TAGS},
    ],
)
def test_text_that_is_cut_is_neither_tokenised_nor_copied(fields):
    prompting, fields = Prompting(200), fields()
    prompting.fit(question="Compiles the chat template.")
    tracemalloc.start()
    try:
        fitted = prompting.fit(**fields)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5e6
    assert prompting.longest_tokenised <= 50_000
    assert len(fitted.tokens[0]) == 190
    cut = RequestContext(Request(**fields)).length - fitted.context_characters
    assert fitted.truncated_tokens == pytest.approx(cut, rel=0.001)


@pytest.mark.parametrize("window", [200, 300_000])
@pytest.mark.parametrize(
    ("truncate", "fields"),
    [
        (False, {"question": "Q", "context": HUGE}),
        (True, {"question": HUGE, "context": "C"}),
        (True, {"messages": [user(HUGE)]}),
        (True, {"messages": [{"role": "assistant", "content": HUGE}, user("Q")]}),
        (True, {"prompt": "P", "contrast_prompt": HUGE}),
    ],
)
def test_a_huge_request_is_refused_from_its_start(window, truncate, fields, monkeypatch):
    prompting = Prompting(window)
    # Tokenising even a start of so wide a window is slow, and its count is known.
    monkeypatch.setattr(prompting.prompters[0].builder.encoder, "_plain", counted := CountingStub())
    with pytest.raises(PromptTooLongError, match="never a question" if truncate else "--truncate"):
        prompting.fit(truncate, **fields)
    assert counted.longest <= 6 * window


class CountingStub:
    longest = 0

    def __call__(self, text):
        self.longest = max(self.longest, len(text))
        return [9] * len(text)


def test_a_huge_continuation_is_refused_untokenised():
    prompting = Prompting(200)
    with pytest.raises(PromptTooLongError, match="continuation has at least 16500000 characters"):
        split_continuations(Request("Q"), prompting.prompters, {}, [HUGE], truncate=True, has_encoder=False)
    assert prompting.longest_tokenised < 200


CUT = (
    "Document {} was cut short to fit the model's window: "
    "only the first 100 of its 1,000 characters were read."
)


@pytest.mark.parametrize(
    ("documents", "notes"),
    [
        (["1" * 100], []),
        (["1" * 100 + " " * 900], []),
        (["1" * 1000], [CUT.format(1)]),
        (["1" * 100, "2"], ["Document 2 was not read, because it did not fit the model's window."]),
        (
            [" ", "1" * 1000, "2", "3", ""],
            [CUT.format(2), "Documents 3 and 4 were not read, because they did not fit the model's window."],
        ),
        (
            ["1" * 99, "2", "3", "4"],
            ["Documents 2 to 4 were not read, because they did not fit the model's window."],
        ),
    ],
)
def test_the_notes_name_what_was_not_read(documents, notes):
    beside = len(Prompting(None).fit(question="Q", context="1").tokens[0]) - 1
    assert list(Prompting(beside + 110).fit(question="Q", context=documents).notes) == notes


def test_only_what_was_read_is_a_source_and_keeps_its_number():
    prompting, request = Prompting(200), Request("Q", context=["", "One.", HUGE, "Four."])
    found = omissions(request, prompting.prompters[0], {}, "document", 10)
    assert [(span.document, span.text) for span in found.spans] == [(1, "One."), (2, "0123")]
    assert ["One." in prompting.tokenizer.decode(tokens) for tokens in found.prompts] == [False, True]


@given(st.lists(st.text("a \n", max_size=4), max_size=4), st.integers(0, 25))
def test_a_start_of_the_context_is_a_start_of_its_joined_documents(documents, limit):
    source = RequestContext(Request("Q", context=documents))
    joined = "\n\n".join(document for document in documents if document.strip())
    assert (source.text(), source.length, source.text(limit)) == (joined, len(joined), joined[:limit])
    assert "\n\n".join(part.text for part in source.parts_within(limit)).rstrip() == joined[:limit].rstrip()


@pytest.mark.parametrize("fields", [{"question": "Q", "context": HUGE}, {"prompt": HUGE}])
def test_a_model_with_no_window_refuses_a_huge_text_untokenised(fields):
    prompting = Prompting(None)
    with pytest.raises(InputError, match="--max-model-len"):
        prompting.fit(**fields)
    assert prompting.longest_tokenised < 100


def test_a_message_that_is_nested_too_deeply_is_refused():
    nested = []
    for _ in range(2000):
        nested = [nested]
    with pytest.raises(InputError, match="refused the messages"):
        Prompting(200).fit(messages=[user("Q") | {"extra": nested}])
