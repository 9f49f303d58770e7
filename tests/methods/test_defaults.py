"""The defaults that depend on the request, and the migration of specs stored under earlier ones."""

import math
from dataclasses import dataclass, replace

import pytest
import tiny
import torch
from cases import CONTEXT, QUESTION

from counterpoint import LLM, parse_method
from counterpoint.methods import ContextContrast, Ruling
from counterpoint.methods.apply import apply_method
from counterpoint.methods.released import released_spec, with_released_defaults

LIKELY, RARE = 20, 21


@dataclass(frozen=True)
class Contrarian(ContextContrast):
    """Loves the rare token, and defines `prepare` without calling its parent's."""

    name = "contrarian"

    def prepare(self, setting):
        return replace(self)

    def rule(self, step):
        scores = step.logprobs[0]
        scores[:, RARE] += 50  # in place, which must not reach the mask
        return Ruling(scores)


@dataclass(frozen=True)
class Masking(Contrarian):
    """Its mask ignores `plausibility`."""

    def mask(self, step, ruling):
        return step.allowed


@dataclass(frozen=True)
class Computing(Contrarian):
    """Its mask computes with `plausibility`."""

    def mask(self, step, ruling):
        shares = step.logprobs[0].exp()
        return shares >= self.plausibility * shares.amax(-1, keepdim=True)


@pytest.fixture(scope="module")
def constant():
    return LLM(tiny.constant_model({LIKELY: 0.99, RARE: 0.01}), tiny.byte_tokenizer())


@pytest.mark.parametrize("kind", [Contrarian, Masking, Computing])
def test_a_users_contrast_is_masked_when_it_samples(constant, kind):
    def write(method, temperature):
        done = constant.generate("Q", context="C", method=method, temperature=temperature, max_tokens=4)
        return set(done.token_ids), done.method

    assert write(kind(), 1) == ({LIKELY}, "contrarian:plausibility=0.1")
    assert write(kind(plausibility=0), 1) == ({RARE}, "contrarian:plausibility=0")
    assert write(kind(), 0) == ({RARE}, "contrarian")


@pytest.mark.parametrize(
    ("spec", "greedy", "sampled"),
    [
        (None, "auto", "auto:plausibility=0.1"),
        ("plain", "plain", "plain"),
        ("adacad", "adacad", "adacad:plausibility=0.1"),
        ("cad:plausibility=0", "cad", "cad:plausibility=0"),
        ("cad:plausibility=0.3", "cad:plausibility=0.3", "cad:plausibility=0.3"),
        ("dola:plausibility=0,layers=1", "dola:plausibility=0,layers=1", "dola:plausibility=0,layers=1"),
        ("lgcd:base=self", "lgcd:base=self", "lgcd:base=self"),
        ("cad + lgcd:base=self", "cad + lgcd:base=self", "cad:plausibility=0.1 + lgcd:base=self"),
    ],
)
def test_a_completion_names_the_mask_that_ran_in_a_spec_that_repeats_it(llm, spec, greedy, sampled):
    for temperature, expected in [(0, greedy), (1.5, sampled)]:
        asked = {"context": CONTEXT, "temperature": temperature, "seed": 1, "max_tokens": 6}
        done = llm.generate(QUESTION, method=spec, **asked)
        assert done.method == expected
        assert llm.generate(QUESTION, method=done.method, **asked).token_ids == done.token_ids


@pytest.mark.parametrize(
    ("options", "temperature", "window"),
    [
        ("", 0.5, 1),
        (",amateur_window=all", 0.5, None),
        (",amateur_temperature=1", 1, 1),
        (",beta=1", 1, None),
        (",beta=1,amateur_temperature=0.5,amateur_window=1", 0.5, 1),
    ],
)
def test_each_form_of_cd_has_its_papers_defaults(options, temperature, window):
    method = parse_method(f"cd:amateur=x{options}")
    assert method.branches()[1].window == window
    logits = [torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.8, 0.2]]).log()]
    first, second = apply_method(method, logits, vocabulary_size=2).scores[0].tolist()
    assert second - first == pytest.approx(math.log(4) / temperature)


@pytest.mark.parametrize(
    ("stored", "today"),
    [
        ("plain", "plain"),
        ("cad:alpha=2", "cad:plausibility=0,alpha=2"),
        ("adacad:plausibility=0.1", "adacad:plausibility=0.1"),
        ("dola", "dola"),
        ("dola:plausibility=0", "dola:plausibility=0"),
        ("lgcd:base=x", "lgcd:base=x"),
        ("arr + lgcd:base=x", "arr:plausibility=0 + lgcd:base=x"),
        ("cd:amateur=x", "cd:amateur=x,amateur_temperature=1,amateur_window=all"),
        ("cd:amateur=x,amateur_window=1", "cd:amateur=x,amateur_temperature=1,amateur_window=1"),
        ("cd:amateur=x,amateur_temperature=0.5", "cd:amateur=x,amateur_temperature=0.5,amateur_window=all"),
        ("cd:amateur=x,beta=0.5", "cd:amateur=x,beta=0.5"),
    ],
)
def test_a_stored_spec_keeps_its_meaning(stored, today):
    migrated = with_released_defaults(parse_method(stored))
    assert (str(migrated), released_spec(migrated)) == (today, stored)
    assert with_released_defaults(migrated) == migrated


def test_a_stored_greedy_contrast_needs_no_change():
    method = parse_method("cad + lgcd:base=x")
    assert with_released_defaults(method, sampling=False) == method
