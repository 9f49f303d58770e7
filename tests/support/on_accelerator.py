"""What `test_accelerator.py` runs in its second process, which has the simulated device."""

import functools
import os

from internals import engine_of, runner_of

from counterpoint import LLM
from counterpoint.runners.transformers import base

FIRST_PART = ["model.embed_tokens", "model.rotary_emb", "model.layers.0"]
SECOND_PART = ["model.layers.1", "model.layers.2", "model.layers.3", "model.norm", "lm_head"]


def split(first, second):
    return dict.fromkeys(FIRST_PART, first) | dict.fromkeys(SECOND_PART, second)


def start():
    os.environ["USE_HUB_KERNELS"] = "NO"  # the kernels package refuses a device that it does not know
    import simulated_device  # noqa: F401


@functools.cache
def load(folder, devices=(), runner="auto"):
    llm = LLM(folder, runner=runner, device_map=split(*devices) if devices else None)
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


def count_a_whole_step(folder, requests):
    """All operations in one step of decoding, and how many tokens were reused."""
    from simulated_device import counts

    llm = LLM(folder, speculation=False, max_step_tokens=100_000)
    streams = [llm.stream(request) for request in requests]
    for stream in streams:
        next(stream)
    engine_of(llm).step()
    counts.clear()
    engine_of(llm).step()
    assert llm.stats.running == len(streams)
    return counts["operations"], llm.stats.tokens_reused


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
