"""Tries a GGUF file in a process of its own, before this one loads it.

llama.cpp answers some damaged or unusual files by aborting, which no Python code can catch. The trial also
measures what the model's cache takes, which differs between architectures. It does not import torch.
"""

import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import llama_cpp
import numpy as np

from counterpoint.errors import InputError
from counterpoint.runners.llamacpp.context import LEAST_TOKENS, Capacity, Context, Row
from counterpoint.runners.llamacpp.weights import Weights

# Characters of one to four bytes, which between them hold every byte that UTF-8 has.
_EVERY_BYTE = "".join(map(chr, [*range(0x801), *range(0x1000, 0x110000, 0x1000)])).encode()
_MARK = "trial: "


@dataclass(frozen=True)
class TrialFacts:
    """What a model's cache takes, in bytes, and what llama.cpp can do with the model."""

    bytes_per_token: int
    state_bytes: int
    """For each sequence, whatever its length. Only recurrent layers have any."""
    winds_back: bool = False
    """Whether a cache can be truncated, and forked in the middle."""
    gives_states: bool = False
    """Whether a pass can return the last layer's hidden states beside the logits."""


def try_model(name: str, files: Sequence[Path], threads: int) -> TrialFacts:
    """Load and run the model in another process. Raises `InputError` with the cause if that fails."""
    result = subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(threads), *map(str, files)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "GGML_NO_BACKTRACE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    # It prints what it knows before each risky step, so a crash there only rules out that step.
    reports = [
        json.loads(line.removeprefix(_MARK)) for line in result.stdout.splitlines() if line.startswith(_MARK)
    ]
    if reports and isinstance(reports[-1], dict):
        return TrialFacts(**reports[-1])
    if reports:
        cause = reports[-1]
    else:
        last_words = result.stderr.strip().rpartition("\n")[2].strip() or f"status {result.returncode}"
        cause = f"it crashed on this file ({last_words:.300})"
    raise InputError(
        f"llama.cpp cannot run {name}: {cause}.\nGive a whole GGUF file of a model that writes text. If it "
        "was cut short, download it again. If its architecture is new, upgrade llama-cpp-python."
    )


def _run(files: Sequence[Path], threads: int) -> Iterator[TrialFacts]:
    weights = Weights(files, gpu_layers=0, repack=False)
    _check_writes_text(weights)
    # A vocabulary that lacks a byte can abort the tokenizer, on whichever text first holds that byte.
    tokens = (ctypes.c_int32 * (4 * len(_EVERY_BYTE)))()
    llama_cpp.llama_tokenize(
        weights.vocabulary, _EVERY_BYTE, len(_EVERY_BYTE), tokens, len(tokens), True, True
    )

    context = Context(weights, Capacity(LEAST_TOKENS, sequences=4), threads)
    if not context.memory:
        raise InputError(f"its architecture, {weights.architecture}, does not write text")
    token = tokens[0]
    logits = context.logits([Row(token, 0, 0, True), Row(token, 0, 1, False), Row(token, 1, 1, True)])
    if np.isnan(logits).any():
        raise InputError("its logits are not numbers")
    one, two = context.bytes_in(0), context.bytes_in(1)
    recurrent = weights.has_recurrent_state
    context.share(1, 2, 0, -1)
    context.restore(context.save())
    facts = TrialFacts(bytes_per_token=two - one, state_bytes=2 * one - two if recurrent else 0)
    yield facts

    if not recurrent and context.truncate(2, 1):
        context.share(1, 3, 0, 1)
        context.logits([Row(token, 1, 2, True), Row(token, 1, 3, True)])
        facts = replace(facts, winds_back=True)
        yield facts
    context.logits_and_states([Row(token, 1, 0, True)])
    yield replace(facts, gives_states=True)


def _check_writes_text(weights: Weights) -> None:
    model = weights.pointer
    is_decoder_only = llama_cpp.llama_model_has_decoder(model) and not llama_cpp.llama_model_has_encoder(
        model
    )
    is_causal = weights.metadata(f"{weights.architecture}.attention.causal") != "false"
    if not (is_decoder_only and is_causal) or llama_cpp.llama_model_is_diffusion(model):
        raise InputError(f"its architecture, {weights.architecture}, is not that of a decoder-only model")
    if llama_cpp.llama_vocab_type(weights.vocabulary) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
        raise InputError("it holds no tokenizer")


def _main(threads: str, *files: str) -> None:
    facts = None
    try:
        for facts in _run(list(map(Path, files)), int(threads)):
            print(_MARK + json.dumps(asdict(facts)), flush=True)
    except (InputError, MemoryError, RuntimeError) as error:
        if facts is None:
            print(_MARK + json.dumps(str(error)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
