"""What `test_accelerator.py` runs in its second process, which has the simulated device."""

import functools
from contextlib import ExitStack
from unittest.mock import patch

from internals import engine_of, module_of, runner_of

from counterpoint import LLM
from counterpoint.engine.jobs import generate
from counterpoint.runners.transformers import base
from counterpoint.sampling import batch

FIRST_PART = ["model.embed_tokens", "model.rotary_emb", "model.layers.0"]
SECOND_PART = ["model.layers.1", "model.layers.2", "model.layers.3", "model.norm", "lm_head"]


def split(first, second, also_first=()):
    return dict.fromkeys([*FIRST_PART, *also_first], first) | dict.fromkeys(SECOND_PART, second)


def start():
    import simulated_device  # noqa: F401


@functools.cache
def load(folder, devices=(), runner="auto", also_first=()):
    llm = LLM(folder, runner=runner, device_map=split(*devices, also_first) if devices else None)
    assert str(runner_of(llm).device) == (devices[0] if devices else "sim:0")
    return llm


def call(model, name, *arguments, **keywords):
    """The runner's name, and the result of a method of the `LLM`. `model` has the arguments of `load`."""
    llm = load(*model)
    return llm.runner.name, getattr(llm, name)(*arguments, **keywords)


def count_a_step(folder, requests):
    """The reads in one step of decoding, and the operations outside the model's pass."""
    from simulated_device import counts

    llm = LLM(folder, speculation=False)
    engine, runner, run = engine_of(llm), runner_of(llm), runner_of(llm).run

    def uncounted_run(feeds):
        before = counts["operations"]
        outputs = run(feeds)
        counts["operations"] = before
        return outputs

    runner.run = uncounted_run
    streams = [llm.stream(request) for request in requests]
    engine.step()
    counts.clear()
    engine.step()
    assert llm.stats.running == len(streams)
    return dict(counts)


def run_together(llm, requests, scored):
    """The results of writing for `requests` and of scoring for `scored`, all in one batch."""
    dispatcher = llm._dispatcher
    jobs = [dispatcher.text_jobs(request, streamed=False)[0] for request in requests]
    jobs += [dispatcher.scoring_job(request, [" north", " up"], None) for request in scored]
    return [job.output.outcome() for job in dispatcher.engine.run_in_order(jobs)]


def count_reads(folder, requests, scored=()):
    """The results of `run_together`, the reads in each of its steps, and how many guesses came true."""
    from simulated_device import counts

    llm = LLM(folder, max_step_tokens=100_000)
    engine, step, reads = engine_of(llm), engine_of(llm).step, []

    def counted_step():
        counts.clear()
        step()
        reads.append(counts["reads"])
        assert not any(job.device_requests for job in engine.scheduler.running), "a job wants a third read"

    engine.step = counted_step
    return run_together(llm, requests, scored), reads, llm.stats.drafts_accepted


@functools.cache
def _load_for_counting(folder, speculation):
    return LLM(folder, speculation=speculation, max_step_tokens=100_000)


def count_a_whole_step(folder, requests, *, speculation=True, always_drafts=False, group_rows=None):
    """All operations in one step of decoding, the shortest draft in it, and how many tokens were reused.

    With `group_rows`, a rule takes only that many rows at once, as it would with a large vocabulary.
    """
    from simulated_device import counts

    llm = _load_for_counting(folder, speculation)
    engine, reused_before = engine_of(llm), llm.stats.tokens_reused
    with ExitStack() as stack:
        if always_drafts:
            stack.enter_context(patch.object(generate, "break_even", lambda *_: 0))
        if group_rows:
            scores = group_rows * module_of(llm).config.vocab_size
            stack.enter_context(patch.object(batch, "ACCELERATOR_GROUP_SCORES", scores))
        for stream in [stack.enter_context(llm.stream(request)) for request in requests]:
            next(stream)
        engine.step()  # a request that shares a prefix copies one page when it starts
        jobs = list(engine.scheduler.running)
        drafted_before = [job.drafted for job in jobs]
        counts.clear()
        engine.step()
        operations = counts["operations"]
        assert llm.stats.running == len(requests)
        draft = min(job.drafted - before for job, before in zip(jobs, drafted_before, strict=True))
    engine.step()
    llm.clear_prefixes()
    return operations, draft, llm.stats.tokens_reused - reused_before


def count_a_search(folder, requests):
    """The most operations in any of a search's first steps after the prompts. Its beams fork in only some."""
    from simulated_device import counts

    llm = _load_for_counting(folder, speculation=True)
    engine, found = engine_of(llm), []
    jobs = [llm._dispatcher.text_jobs(request, streamed=False)[0] for request in requests]
    for job in jobs:
        engine.add(job)
    while not all(job.has_run for job in jobs):
        engine.step()
    for _ in range(3):
        counts.clear()
        engine.step()
        found.append(counts["operations"])
    assert llm.stats.running == len(requests)
    for job in jobs:
        engine.cancel(job)
    engine.step()
    return max(found)


def budget(folder, runner, spare):
    """The default KV budget of the model on two devices that have this much to spare."""
    real, base.spare_memory = base.spare_memory, lambda device: spare[device.index]
    try:
        return LLM(folder, device_map=split("sim:0", "sim:1"), runner=runner).stats.kv_limit
    finally:
        base.spare_memory = real


def prefix_bytes_around_a_load(folder, method):
    llm = LLM(folder)
    llm.generate(prompt="A long river runs north past the old mill.", max_tokens=1)
    before = llm.stats.prefix_bytes
    with llm.stream(prompt="A", method=method):
        return before, llm.stats.prefix_bytes
