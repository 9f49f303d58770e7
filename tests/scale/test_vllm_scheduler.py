"""Random crowds through the scheduler. A stand-in for the model makes thousands of steps cheap."""

import random
from collections import deque
from copy import copy
from dataclasses import replace

import pytest
from scaling import scheduler
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from counterpoint.methods import Asked
from counterpoint.options import DecodingOptions
from counterpoint.scale.vllm.messages import KEY, TWIN, Lora, PairSpec, TokenReport
from counterpoint.scale.vllm.scheduler import Scheduler

STEPS = 5000


def cramped(real, chance, overlapping):
    config = copy(real.vllm_config)
    config.scheduler_config = limits = copy(config.scheduler_config)
    limits.async_scheduling = overlapping
    limits.max_num_seqs = chance.choice([2, 3, 5, 16])
    limits.max_num_batched_tokens = limits.max_num_scheduled_tokens = chance.choice([16, 24, 256])
    # The largest pair takes 8 blocks, and vLLM keeps one back.
    cache = replace(real.kv_cache_config, num_blocks=chance.choice([9, 12, 100]))
    return Scheduler(config, cache, real.structured_output_manager, real.block_size)


def crowd(chance, block_size, adapters):
    def prompt():
        return [chance.randrange(2)] * chance.choice([1, 1, 2, 20, 32, 33, 64, 90])

    for index in range(10):
        number, paired = chance.choice([None, *adapters]), chance.random() < 0.8
        pair = PairSpec(
            asked=Asked(),
            method="cad",
            options=DecodingOptions(),
            phase="answering",
            sample_index=0,
            twin_prompt=prompt(),
            twin_adapter=number and Lora(str(number), number, "folder"),
        )
        yield Request(
            str(index),
            prompt(),
            SamplingParams(
                max_tokens=chance.choice([1, 5, 36]), extra_args=pair.as_extra_args() if paired else None
            ),
            None,
            lora_request=LoRARequest(str(number), number, "folder") if number and not paired else None,
            block_hasher=get_request_block_hasher(block_size, sha256),
        )


def run_model(paired, plan, step):
    names = list(plan.num_scheduled_tokens)
    # A half that was scheduled alone has been preempted by now. It samples all the same.
    sampled = [[] if paired.requests[name].is_prefill_chunk else [step % 200] for name in names]
    output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
    output.ec_connector_output = {name: TokenReport().model_dump_json() for name in names}
    return output


@pytest.mark.parametrize("overlapping", [False, True], ids=["sync", "async"])
def test_every_crowd_finishes_with_its_halves_in_step(roomy, overlapping):
    for seed in range(300):
        chance = random.Random(seed)
        paired = cramped(scheduler(roomy), chance, overlapping)
        requests = list(crowd(chance, paired.block_size, [1, 2] if paired.lora_config else []))
        arrivals, in_flight, twins, aborted = deque(requests), deque(), {}, set()
        for step in range(STEPS):
            while arrivals and chance.random() < 0.5:
                paired.add_request(request := arrivals.popleft())
                twins[request] = paired._mates.get(request, request)
            if twins and chance.random() < 0.01:
                aborted.add(victim := chance.choice(list(twins)))
                paired.finish_requests(victim.request_id, RequestStatus.FINISHED_ABORTED)
            in_flight.append((plan := paired.schedule(), run_model(paired, plan, step)))
            if len(in_flight) > overlapping:
                for result in paired.update_from_output(*in_flight.popleft()).values():
                    for output in result.outputs:
                        assert not output.request_id.endswith(TWIN)
                        assert (
                            TokenReport.model_validate_json(output.kv_transfer_params[KEY][0]).error is None
                        ), seed
            if not arrivals and not paired.requests:
                break
        assert (paired.requests, paired._mates, paired.get_kv_cache_usage()) == ({}, {}, 0), seed
        for lead in set(requests) - aborted:
            assert lead.num_output_tokens == lead.max_tokens, seed
            assert list(lead.output_token_ids) == list(twins[lead].output_token_ids), seed
