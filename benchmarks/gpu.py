"""Checks and times every runner on this machine's accelerator, beside transformers. It downloads nothing.

python benchmarks/gpu.py

The models have real shapes and random weights. The check runs each one's first layers, so that a float32 copy
fits too. It fails if a runner's log-probabilities are further from float32's than transformers' own allow.
It also fails if a runner that should take the model here refuses it, or falls back to a slower path.
"""

import gc
import random
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

from counterpoint import LLM, CounterpointError, CounterpointWarning, InputError, Request
from counterpoint.backends.builtin import BuiltinBackend
from counterpoint.config import EngineConfig, read_engine_config
from counterpoint.evaluation.bench.random_model import numbered_tokenizer
from counterpoint.models.info import Origin
from counterpoint.models.loading import choose_device
from counterpoint.runners.transformers.model import TransformersModel
from counterpoint.runners.transformers.selection import paged_obstacle

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
# How many times transformers' own error in the same precision a runner's error may be.
TOLERANCE = 1.5
RUNNERS = ("paged", "packed", "stock")


@dataclass(frozen=True)
class Shape:
    """A family, its number of layers, how many hold one of each kind, and its `SIZES`."""

    family: str
    layers: int
    checked_layers: int
    sizes: tuple[int, ...]
    more: dict[str, Any]


SHAPES = {
    "llama-8b": Shape("llama", 32, 4, (128256, 4096, 14336, 32, 8, 128), {"max_position_embeddings": 8192}),
    "gemma3-4b": Shape("gemma3_text", 34, 6, (262208, 2560, 10240, 8, 4, 256), {"sliding_window": 1024}),
    "qwen3.5-4b": Shape("qwen3_5_text", 32, 4, (248320, 2560, 9216, 16, 4, 256), {}),
    # Four of its 24 layers, since the whole would take 42 GB unquantised.
    "gpt-oss-20b": Shape("gpt_oss", 4, 2, (201088, 2880, 2880, 64, 8, 64), {"num_local_experts": 32}),
    # Latent attention. Four of its 27 layers, since the whole would take 31 GB.
    "deepseek-v2-lite": Shape(
        "deepseek_v2",
        4,
        2,
        (102400, 2048, 10944, 16, 16, 64),
        {"q_lora_rank": None, "first_k_dense_replace": 1, "max_position_embeddings": 8192}
        | {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408},
    ),
}


@dataclass(frozen=True)
class Subject:
    """One shape on one device. Each call makes the same weights again, as loading rearranges them."""

    shape: Shape
    layers: int
    device: str
    dtype: torch.dtype
    failed_runners: list[str] = field(default_factory=list)
    """The runners that should have loaded it, and did not."""

    def module(self) -> Any:
        """Return the transformers model."""
        gc.collect()
        torch.cuda.empty_cache()
        sizes = dict(zip(SIZES, self.shape.sizes, strict=True)) | self.shape.more
        config = AutoConfig.for_model(self.shape.family, num_hidden_layers=self.layers, **sizes)
        torch.manual_seed(0)
        with torch.device(self.device):
            return AutoModelForCausalLM.from_config(config, dtype=self.dtype).eval()

    def engines(self, speculation: bool) -> Iterator[LLM]:
        """Yield the model on each runner that takes it here."""
        for runner in RUNNERS:
            config = read_engine_config({"runner": runner, "speculation": speculation})
            if model := self._load(config):
                with LLM.from_backend(BuiltinBackend(model, config)) as llm:
                    del model
                    yield llm

    def _load(self, config: EngineConfig) -> TransformersModel | None:
        module, tokenizer = self.module(), numbered_tokenizer(self.shape.sizes[0])
        if config.runner == "paged" and (obstacle := paged_obstacle(module)):
            print(f"  paged: skipped, as {obstacle}")
            return None
        try:
            # A warning at load says that a slower path has taken the place of the one to be checked.
            with warnings.catch_warnings(action="error", category=CounterpointWarning):
                return TransformersModel(module, tokenizer, Origin(self.shape.family, None), config)
        except (InputError, CounterpointWarning) as error:
            print(f"  {config.runner}: FAILED. {error}")
            self.failed_runners.append(config.runner)
            return None

    def prompts(self, count: int, length: int) -> list[list[int]]:
        """Return random prompts."""
        return [
            random.Random(seed).choices(range(10, self.shape.sizes[0]), k=length) for seed in range(count)
        ]


def as_text(tokens: list[int]) -> str:
    """Return the text that the made-up tokenizer reads as these tokens."""
    return " ".join(f"w{token}" for token in tokens)


@torch.inference_mode()
def check(subject: Subject, length: int) -> bool:
    """Print each runner's error, on questions that share a document, and return whether all are small."""
    (document,) = subject.prompts(1, length)
    prompts = [document + question for question in subject.prompts(4, 9)[1:]] + [document[:5]]
    requests = [Request(prompt=as_text(prompt)) for prompt in prompts]
    answers = {
        llm.runner.name: llm.generate(requests, max_tokens=12, ignore_eos=True, logprobs=20)
        for llm in subject.engines(speculation=True)
    }

    def logprobs(module: Any, runner: str) -> torch.Tensor:
        """The module's log-probabilities of the tokens that this runner listed."""
        found = []
        for prompt, answer in zip(prompts, answers[runner], strict=True):
            ids = torch.tensor([prompt + answer.token_ids[:-1]], device=subject.device)
            logits = module(input_ids=ids, logits_to_keep=len(answer.token_ids)).logits[0]
            listed = torch.tensor([[entry.token_id for entry in step.top] for step in answer.logprobs or ()])
            found.append(logits.float().log_softmax(-1).cpu().gather(-1, listed))
        return torch.cat(found)

    module = subject.module()
    theirs = {runner: logprobs(module, runner) for runner in answers}
    module.float()
    passed = True
    for runner, done in answers.items():
        steps = [step for answer in done for step in answer.logprobs or ()]
        ours, exact = (
            torch.tensor([[entry.contrasted for entry in step.top] for step in steps]),
            logprobs(module, runner),
        )
        error, usual = (float((found - exact).square().mean().sqrt()) for found in (ours, theirs[runner]))
        is_close = error <= TOLERANCE * usual + 1e-4
        verdict = "ok" if is_close else "FAILED"
        print(f"  {runner}: off by {error:.4f} nats, and transformers by {usual:.4f}: {verdict}")
        passed &= is_close
    return passed


def wait_for_device() -> None:
    """Return once the accelerator, if there is one, has done all its work."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def seconds(work: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    """Return the time of the second of two runs. The first records graphs and sizes the cache."""
    work()
    before()
    wait_for_device()
    start = time.perf_counter()
    work()
    wait_for_device()
    return time.perf_counter() - start


def time_runners(subject: Subject, length: int, tokens: int, batch: int) -> None:
    """Print the speed of `adacad` on each runner, as a ratio to transformers' plain `generate`."""
    module, plain = subject.module(), {}
    for count in (1, batch):
        ids = torch.tensor(subject.prompts(count, length), device=subject.device)
        settings = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        generate = partial(module.generate, ids, attention_mask=torch.ones_like(ids), **settings)
        plain[count] = seconds(generate)
        print(f"  transformers, {count} at once: {count * tokens / plain[count]:.0f} tokens/s")
    del module, generate
    # A random model repeats itself, which would make guessing too easy.
    for llm in subject.engines(speculation=False):
        for count in (1,) if llm.runner.name == "stock" else (1, batch):
            prompts = subject.prompts(count, length)
            requests = [Request(prompt=as_text(one), contrast_prompt=as_text(one[-20:])) for one in prompts]
            write = partial(llm.generate, requests, method="adacad", max_tokens=tokens, ignore_eos=True)
            ratio = plain[count] / seconds(write, llm.clear_prefixes)
            print(f"  adacad on {llm.runner.name}, {count} at once: {ratio:.2f} times as fast")


def main(
    shape: list[str] = list(SHAPES),  # noqa: B006
    device: str | None = None,
    dtype: str = "bfloat16",
    layers: int | None = typer.Option(None, help="Time only this many layers, on a GPU with under 24 GB."),
    prompt_tokens: int = 512,
    tokens: int = 64,
    batch: int = 32,
) -> None:
    place, failed = choose_device(device), []
    if place == "cpu" and device is None:
        raise SystemExit("PyTorch finds no accelerator. Add --device cpu to run on the processor.")
    for name in shape:
        chosen, precision = SHAPES[name], getattr(torch, dtype)
        print(f"{name} in {dtype} on {place}", flush=True)
        checked = Subject(chosen, chosen.checked_layers, place, precision)
        timed = Subject(chosen, min(layers or chosen.layers, chosen.layers), place, precision)
        try:
            # Long enough for pages to leave Gemma's window.
            passed = check(checked, 3 * prompt_tokens)
            time_runners(timed, prompt_tokens, tokens, batch)
        except (CounterpointError, torch.OutOfMemoryError) as error:
            print(f"  FAILED: {error}")
            passed = False
        if not passed or checked.failed_runners or timed.failed_runners:
            failed.append(name)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    typer.run(main)
