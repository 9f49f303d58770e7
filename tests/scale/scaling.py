"""Settings that keep vLLM and Ray on this machine, and requests on which the methods matter."""

import json
import os
import random
import subprocess
import sys

import torch
from internals import engine_of

from counterpoint import LLM, Request

GPUS = torch.cuda.device_count()
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TRITON_F32_DEFAULT": "ieee",
    # Ray reads these when it is imported, which vLLM does too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
ENGINE = {"block_size": 32, "kv_cache_memory_bytes": 2**26}
if GPUS:
    ENGINE |= {"gpu_memory_utilization": 0.1}
else:
    ENVIRONMENT |= {
        "VLLM_TARGET_DEVICE": "cpu",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",  # or vLLM turns Triton off for want of a driver
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    ENGINE |= {
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        "kernel_config": {"enable_jit_warmup": False},
    }
WINDOW = 320
# Engines in one process share their process groups, which the first to be collected would destroy.
STARTED = []
APART = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
WORDS = ["river", "mill", "north", "Orl", "bridge", "snow", "old", "runs", "past", "the", "seven", "lamp"]


def start(folder, dtype="float32", /, **arguments):
    engine = json.loads(json.dumps(ENGINE | arguments))  # vLLM changes what it is given
    STARTED.append(LLM(folder, backend="vllm", dtype=dtype, max_model_len=WINDOW, engine_args=engine))
    return STARTED[-1]


def scheduler(llm):
    return engine_of(llm).link.engine.engine_core.engine_core.scheduler


def vllm_flags(**arguments):
    pairs = [f"--engine-arg={name}={json.dumps(value)}" for name, value in (ENGINE | arguments).items()]
    return ["--backend", "vllm", "--dtype", "float32", "--max-model-len", str(WINDOW), *pairs]


def text(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def pairs(count, **options):
    """Of unlike lengths, so that halves finish their prompts at different steps."""
    return [
        Request(
            prompt=f"{text(index, 4 + 5 * (index % 4))}? {text(-index, 2)}",
            contrast_prompt=text(-index, (0, 2, 14)[index % 3]),
            **{"method": "cad:alpha=2", "max_tokens": 12, "ignore_eos": True} | options,
        )
        for index in range(count)
    ]


def command(*arguments, **environment):
    line = [sys.executable, "-m", "counterpoint", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment, timeout=400)
