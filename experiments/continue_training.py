"""Continues a model's training on plain texts, with all its weights and no replay of its old data."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup, set_seed

from counterpoint.atomic_files import replacing


@dataclass(frozen=True)
class Recipe:
    """Each of the `steps` reads `batch` windows of `window` tokens. No token is read twice."""

    steps: int
    learning_rate: float
    window: int
    batch: int = 4
    seed: int = 0


def continue_training(model: str, texts: Sequence[str], recipe: Recipe, output: Path) -> None:
    """Train the model on the texts, and save it into the output folder."""
    set_seed(recipe.seed)
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    encoded = tokenizer(list(texts), verbose=False)["input_ids"]
    stream = torch.cat([torch.tensor([*tokens, tokenizer.eos_token_id]) for tokens in encoded])
    steps, possible = recipe.steps, len(stream) // (recipe.window * recipe.batch)
    if possible < steps:
        raise typer.BadParameter(f"There is text for {possible} steps, not {steps}.")
    windows = stream.unfold(0, recipe.window, recipe.window)

    optimizer = torch.optim.AdamW(
        network.parameters(), lr=recipe.learning_rate, betas=(0.9, 0.95), fused=True
    )
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    started = time.perf_counter()
    for step, batch in enumerate(windows[torch.randperm(len(windows))].split(recipe.batch)[:steps], 1):
        loss = network(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - started
        print(f"step {step} of {steps}: loss {loss.item():.3f}, {seconds:.0f} s", flush=True)

    with replacing(output) as draft:
        network.bfloat16().save_pretrained(draft)  # as its base was saved
        tokenizer.save_pretrained(draft)
