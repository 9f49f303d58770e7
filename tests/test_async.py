"""Async calls give the same answers without blocking the loop, and `close` frees everything."""

import asyncio
import gc
import subprocess
import sys
import threading
import weakref
from dataclasses import dataclass

import pytest
from cases import CONTEXT, QUESTION
from internals import engine_of, module_of

from counterpoint import LLM, CounterpointWarning, GenerationError, InputError, Plain, Request

ASK = Request(QUESTION, context=CONTEXT, max_tokens=16, ignore_eos=True)
ENDLESS = Request(prompt="Hi", max_tokens=2000, ignore_eos=True)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def test_agenerate_and_astream_equal_generate(llm):
    async def main():
        pieces = [piece async for piece in llm.astream(ASK, trace=True)]
        return await llm.agenerate(ASK), await llm.agenerate(ASK, beams=2), pieces

    one, beams, pieces = asyncio.run(main())
    assert (one, beams) == (llm.generate(ASK), llm.generate(ASK, beams=2))
    assert "".join(pieces) == one.text
    assert pieces[-1].completion.token_ids == one.token_ids


def test_a_list_keeps_its_order_and_a_bad_request_fails_alone(llm):
    requests = [ASK, Request("Why?", method="cad"), Request(prompt="Hi", max_tokens=3)]
    with pytest.warns(CounterpointWarning, match="1 of 3 requests failed"):
        found = asyncio.run(llm.agenerate(requests))
    assert found == list(llm.generate_each(requests))
    with pytest.raises(InputError, match="has no context"):
        asyncio.run(llm.agenerate(requests[1]))


def test_samples_differ_and_the_first_is_the_seeds_own_text(llm):
    async def main():
        streams = await llm.astream_samples(ASK, n=3, temperature=2, seed=1, method="plain")
        return [(await stream.read_to_end()).text for stream in streams]

    texts = asyncio.run(main())
    assert len(set(texts)) == 3
    assert texts[0] == llm.generate(ASK, temperature=2, seed=1, method="plain").text


@dataclass(frozen=True)
class WaitsForTheLoop(Plain):
    loop_ran = threading.Event()

    def rule(self, step):
        assert self.loop_ran.wait(30)
        return super().rule(step)


def test_the_event_loop_runs_while_the_model_does(llm):
    async def main():
        answer = asyncio.create_task(llm.agenerate(ASK, method=WaitsForTheLoop()))
        await until(lambda: llm.stats.running)
        WaitsForTheLoop.loop_ran.set()
        return await answer

    assert asyncio.run(main()).token_ids == llm.generate(ASK, method="plain").token_ids


@pytest.mark.parametrize("way", ["cancel the task", "leave the loop", "drop the stream"])
def test_giving_up_stops_the_work_and_frees_the_cache(kit, way):
    llm = LLM(kit.folder, device="cpu", speculation=False)

    async def main():
        if way == "cancel the task":
            task = asyncio.create_task(llm.agenerate(ENDLESS))
            await until(lambda: llm.stats.running)
            task.cancel()
        elif way == "leave the loop":
            async for _ in llm.astream(ENDLESS):
                break
        else:
            await anext((await llm.astream_samples(ENDLESS))[0])
        await until(lambda: (llm.stats.running, llm.stats.kv_bytes) == (0, 0))

    asyncio.run(main())
    assert 0 < llm.stats.passes < 1900


def test_an_engine_that_stops_fails_every_reader(kit, monkeypatch):
    llm = LLM(kit.folder, device="cpu")
    monkeypatch.setattr(engine_of(llm), "step", lambda: 1 / 0)
    for _ in range(2):
        with pytest.raises(GenerationError, match="The engine has stopped: ZeroDivisionError"):
            asyncio.run(llm.agenerate(ASK))
    assert not llm.healthy


def test_the_calling_thread_can_run_the_model(kit):
    llm, threads = LLM(kit.model, kit.tokenizer, runner="stock"), set()
    asyncio.run(llm.agenerate(ASK))  # leaves the background thread waiting
    with module_of(llm).register_forward_hook(lambda *_: threads.add(threading.current_thread())):
        found = llm.run_engine_during(lambda: asyncio.run(llm.agenerate(ASK)))
    assert threads == {threading.current_thread()}
    assert found == llm.generate(ASK)


def test_close_fails_unfinished_requests_and_frees_the_model(kit):
    with LLM(kit.folder, device="cpu") as llm:
        module, stream = weakref.ref(module_of(llm)), llm.stream(ENDLESS)
        next(stream)
    with pytest.raises(GenerationError, match="closed before"):
        list(stream)
    with pytest.raises(InputError, match="is closed"):
        llm.generate(ASK)
    llm.close()
    del stream
    gc.collect()
    assert module() is None


def test_close_wakes_an_async_reader(kit):
    llm = LLM(kit.folder, device="cpu")

    async def main():
        answer = asyncio.create_task(llm.agenerate(ENDLESS))
        await until(lambda: llm.stats.running)
        llm.close()
        await answer

    with pytest.raises(GenerationError, match="closed before"):
        asyncio.run(main())


def test_an_interrupt_reaches_the_thread_that_runs_the_model_and_spoils_nothing(kit, monkeypatch):
    llm = LLM(kit.folder, device="cpu")

    def interrupt():
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(engine_of(llm), "step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        llm.run_engine_during(lambda: asyncio.run(llm.agenerate(ASK)))
    assert asyncio.run(llm.agenerate(ASK)) == llm.generate(ASK)


@pytest.mark.parametrize("arguments", [{"n": 0}, {"n": "2"}, {"fill_up_to": 0}])
def test_a_bad_count_is_named(llm, arguments):
    with pytest.raises(InputError, match=f"{next(iter(arguments))} cannot be"):
        asyncio.run(llm.astream_samples(ASK, **arguments))


def test_a_failure_is_reported_at_the_callers_line(llm):
    with pytest.warns(CounterpointWarning) as caught:
        llm.generate([Request("Why?", method="cad")])
    assert caught[0].filename == __file__


LEAVING = """
import asyncio, sys
from counterpoint import LLM

async def main(llm):
    (stream,) = await llm.astream_samples(prompt="Hi", max_tokens=2000, ignore_eos=True)
    await anext(stream)
    return stream

unfinished = asyncio.run(main(LLM(sys.argv[1], device="cpu")))
"""


@pytest.mark.slow
def test_a_program_can_end_while_a_request_runs(kit):
    assert subprocess.run([sys.executable, "-c", LEAVING, kit.folder], timeout=200).returncode == 0
