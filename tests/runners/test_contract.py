"""What `runners/base.py` promises the engine. To hold a new runner to it, add a line to `RUNNERS`."""

import math
import random
import subprocess
import sys
from contextlib import nullcontext

import pytest
import reference as ref
import tiny
import torch
from internals import as_on_an_accelerator, runner_of

from counterpoint import LLM
from counterpoint.runners.base import Feed

# The runner's name, the family of a tiny model that it takes, and the arguments with which `LLM` chooses it.
RUNNERS = {
    "fused": ("packed", "llama", {}),
    "packed": ("packed", "gemma2", {}),
    "gathered": ("packed", "gpt_oss", {}),
    "paged": ("paged", "mistral", {"runner": "paged"}),
    "stock": ("stock", "llama", {"runner": "stock"}),
    "stock, sliding window": ("stock", "mistral", {"runner": "stock"}),
    "hybrid": ("packed", "lfm2", {}),
    "stock, recurrent": ("stock", "lfm2", {"runner": "stock"}),
    "stock, no cache": ("stock", "openai-gpt", {}),
}


def text(seed, length):
    return random.Random(seed).choices(range(4, tiny.VOCABULARY), k=length)


# Longer than a page, a segment that is copied, and any sliding window.
LONG = text(0, 270)


class Subject:
    """Drives a runner as the engine does, and holds its logits to the model's uncached pass."""

    def __init__(self, runner, model):
        self.runner, self.model, self.caches = runner, model, []

    def new_cache(self):
        self.caches.append(self.runner.new_cache())
        return self.caches[-1]

    def fork(self, cache, length):
        self.caches.append(cache.fork(length))
        return self.caches[-1]

    def feed(self, *branches):
        """Brings each (cache, text) up to date in one call, and returns the logits of each last token."""
        for cache, tokens in branches:
            assert cache.reserve(len(tokens))
        feeds = [Feed(cache, tokens[cache.length :], logits=1) for cache, tokens in branches]
        outputs = self.runner.run(feeds)
        for (cache, tokens), output in zip(branches, outputs, strict=True):
            assert cache.length == len(tokens)
            self.assert_right(output.logits, tokens)
        return [output.logits for output in outputs]

    def assert_right(self, logits, tokens):
        expected = ref.run(self.model, tokens).logits[0, len(tokens) - len(logits) :]
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module", params=RUNNERS)
def loaded(request, tmp_path_factory):
    name, family, arguments = RUNNERS[request.param]
    model = tiny.random_model(family)
    folder = tiny.save(tmp_path_factory.mktemp(family), model)
    with as_on_an_accelerator() if request.param == "gathered" else nullcontext():
        llm = LLM(folder, device="cpu", kv_memory="16MB", **arguments)
    assert llm.runner.name == name
    return llm, model


@pytest.fixture
def subject(loaded):
    llm, model = loaded
    subject = Subject(runner_of(llm), model)
    budget = subject.runner.budget
    limit = budget.limit
    with torch.inference_mode():
        yield subject
        for cache in subject.caches:
            cache.release()
    budget.limit = limit
    assert budget.used == 0


def test_a_text_fed_in_the_chunks_that_it_allows(subject):
    runner, cache, tokens = subject.runner, subject.new_cache(), text(1, 60)
    assert cache.reserve(len(tokens))
    for allowance in (7, 1, 20, 3, 100):
        count = runner.chunk(cache.length, len(tokens), allowance)
        end = cache.length + count
        assert end <= len(tokens)
        if count:
            (output,) = runner.run([Feed(cache, tokens[cache.length : end], logits=count)])
            assert len(output.logits) == count
            subject.assert_right(output.logits, tokens[:end])
    assert cache.length == len(tokens)


def test_a_feed_that_wants_no_logits_still_fills_the_cache(subject):
    cache, tokens = subject.new_cache(), text(2, 20)
    assert cache.reserve(15)
    (output,) = subject.runner.run([Feed(cache, tokens[:15])])
    assert (len(output.logits), cache.length) == (0, 15)
    subject.feed((cache, tokens))


def test_a_batch_equals_each_branch_alone(subject):
    texts = [text(3, 1), LONG, text(4, 17)]
    caches = [subject.new_cache() for _ in texts]
    subject.feed(*zip(caches, texts, strict=True))
    # Decoding, a draft and a new prompt in one call.
    caches.append(subject.new_cache())
    texts = [[*texts[0], 9], [*LONG, 9], [*texts[2], 9, 8, 7], text(5, 30)]
    together = subject.feed(*zip(caches, texts, strict=True))
    for logits, tokens in zip(together, texts, strict=True):
        torch.testing.assert_close(logits, subject.feed((subject.new_cache(), tokens))[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("length", [0, 5, 256, len(LONG)])
def test_a_fork_and_its_parent_go_their_own_ways(subject, length):
    parent = subject.new_cache()
    subject.feed((parent, LONG))
    fork = subject.fork(parent, length)
    assert fork.length in ((length,) if subject.runner.forks_freely else (length, 0))
    assert parent.length == len(LONG)
    for count in (1, 3):
        subject.feed((fork, LONG[:length] + [7] * count), (parent, LONG + [8] * count))
    parent.release()
    subject.feed((fork, LONG[:length] + [7] * 4))


def test_a_parent_that_is_wound_back_leaves_its_fork_alone(subject):
    parent = subject.new_cache()
    subject.feed((parent, LONG))
    fork = subject.fork(parent, len(LONG))
    parent.truncate(260)
    subject.feed((parent, LONG[:260] + text(6, 8)))
    subject.feed((fork, [*LONG, 7]))


@pytest.mark.parametrize("length", [0, 5, 256, 265, len(LONG) + 5])
def test_a_truncated_cache_forgets_only_what_follows(subject, length):
    cache, kept = subject.new_cache(), LONG[:length]
    subject.feed((cache, LONG))
    cache.truncate(length)
    assert cache.length in ((len(kept),) if subject.runner.forks_freely else (len(kept), 0))
    subject.feed((cache, kept + text(7, 4)))


def test_a_released_cache_gives_its_memory_back_and_can_be_used_again(subject):
    runner, cache = subject.runner, subject.new_cache()
    subject.feed((cache, LONG))
    assert runner.budget.used == runner.cache_bytes(len(LONG))
    for _ in range(2):
        cache.release()
        assert (cache.length, runner.budget.used) == (0, 0)
    subject.feed((cache, text(8, 10)))


def test_forks_are_charged_for_what_they_do_not_share(subject):
    runner, parent = subject.runner, subject.new_cache()
    subject.feed((parent, LONG))
    size = runner.budget.used
    fork = subject.fork(parent, len(LONG))
    shared = sum(block.size for block in fork.blocks if block.owners == 2)
    assert runner.budget.used == 2 * size - shared
    if runner.forks_freely:
        assert shared == size
    parent.release()
    assert runner.budget.used == size


def test_room_past_the_budget_is_refused_and_nothing_is_lost(subject):
    runner, cache = subject.runner, subject.new_cache()
    subject.feed((cache, LONG[:20]))
    used, needed = runner.budget.used, runner.cache_bytes(len(LONG))
    grows = needed > used  # a recurrent state does not, and a runner with no cache needs no memory
    runner.budget.limit = needed - 1 if grows else math.inf
    assert cache.reserve(len(LONG)) != grows
    assert (cache.length, runner.budget.used) == (20, used)
    runner.budget.limit = needed
    subject.feed((cache, LONG))


def test_any_history_of_forks_and_rollbacks_gives_the_right_logits(subject):
    """Memory is moved and freed meanwhile, and tokens leave any sliding window."""
    rng, live = random.Random(0), []
    for step in range(60 if subject.runner.forks_freely else 12):
        cache, tokens = rng.choice(live) if live and rng.random() < 0.85 else (subject.new_cache(), [])
        length = rng.choice([len(tokens), max(len(tokens) - 8, 0), rng.randint(0, len(tokens))])
        shortest = cache.shortest
        if rng.random() < 0.4:
            cache = subject.fork(cache, length)
        else:
            cache.truncate(length)
            live = [entry for entry in live if entry[0] is not cache]
        if subject.runner.forks_freely:
            assert cache.length == (length if length >= shortest else 0)
        live.append((cache, tokens[:length] + text(step, rng.choice([1, 3, 40, 100]))))
        subject.feed(live[-1])
        for cache, tokens in (stepping := rng.sample(live, min(len(live), 2))):
            cache.slide(cache.length - 8)
            assert cache.shortest <= cache.length
            tokens.append(7)
        subject.feed(*stepping)
        while len(live) > (1 if step % 25 == 24 else 12):
            live.pop(rng.randrange(len(live)))[0].release()


def test_passes_and_tokens_are_counted(subject):
    runner = subject.runner
    passes, tokens = runner.passes, runner.tokens_fed
    subject.feed((subject.new_cache(), text(9, 6)), (subject.new_cache(), text(10, 4)))
    assert runner.passes - passes in (1, 2)
    assert runner.tokens_fed - tokens == 10


@pytest.mark.slow
def test_the_interface_needs_no_transformers():
    program = "import sys, counterpoint.runners.base; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
