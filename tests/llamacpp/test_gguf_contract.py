"""Every runner's tests, on llama.cpp, and the ways in which its cache differs from the others."""

import pytest
from test_contract import *  # noqa: F403
from test_contract import LONG

from counterpoint import LLM
from counterpoint.runners.llamacpp import pool


@pytest.fixture(scope="module", params=["llama", "sliding", "hybrid", "recurrent"])
def loaded(request, files):
    converted = files.families[request.param]
    llm = LLM(converted.file, kv_memory="16MB")
    assert llm.runner.name == "llamacpp"
    return llm, converted.model


@pytest.fixture(autouse=True)
def _pools_shrink(monkeypatch):
    monkeypatch.setattr(pool, "WORTH_SHRINKING", 0)


def test_past_the_last_sequence_room_is_refused_and_a_fork_is_empty(subject):
    runner, parent = subject.runner, subject.new_cache()
    subject.feed((parent, LONG[:9]))
    forks = [subject.fork(parent, 9) for _ in range(runner.max_caches)]
    assert [fork.length for fork in forks] == [9] * (runner.max_caches - 1) + [0]
    used = runner.budget.used
    assert not forks[-1].reserve(10)
    assert runner.budget.used == used
    subject.feed(*((fork, [*LONG[:9], 4 + index]) for index, fork in enumerate(forks[:-1])))
    parent.release()
    subject.feed((forks[-1], LONG[:10]))


def test_a_device_with_no_room_to_grow_refuses_and_keeps_what_it_has(subject, monkeypatch):
    cache, make = subject.new_cache(), pool.Context
    subject.feed((cache, LONG))

    def small_device(weights, capacity, *others):
        if capacity.tokens > 20_000:
            raise MemoryError
        return make(weights, capacity, *others)

    monkeypatch.setattr(pool, "Context", small_device)
    subject.runner.budget.limit = 2**40
    assert not subject.new_cache().reserve(30_000)
    assert subject.runner.budget.used == subject.runner.cache_bytes(len(LONG))
    subject.feed((cache, [*LONG, 7]))
