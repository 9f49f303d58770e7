"""Continues a model's training on German articles, to make the language-adapted model that LGCD needs."""

import json
import time
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup, set_seed

# The articles after these are held out.
TRAINING_ARTICLES = 600
WINDOW = 256
BATCH = 4
# At 1e-3, batches this small make the German loss rise.
LEARNING_RATE = 3e-4


def adapt(
    articles: Path, output: Path, model: str = "HuggingFaceTB/SmolLM2-135M", steps: int = 80, seed: int = 0
) -> None:
    """Train all weights of the model on a JSON Lines file of articles, and save it into the output folder."""
    set_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    lines = articles.read_bytes().splitlines()[:TRAINING_ARTICLES]
    encoded = tokenizer([json.loads(line)["text"] for line in lines], verbose=False)["input_ids"]
    stream = torch.cat([torch.tensor([*tokens, tokenizer.eos_token_id]) for tokens in encoded])
    windows = stream.unfold(0, WINDOW, WINDOW)
    if len(windows) < steps * BATCH:
        raise typer.BadParameter(f"{articles} has text for {len(windows) // BATCH} steps, not {steps}.")

    optimizer = torch.optim.AdamW(network.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    started = time.perf_counter()
    for step, batch in enumerate(windows[torch.randperm(len(windows))].split(BATCH)[:steps], 1):
        loss = network(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - started
        print(f"step {step} of {steps}: loss {loss.item():.3f}, {seconds:.0f} s", flush=True)

    # Saved as its base was, and under its own name only once whole.
    partial = output.with_name(f"{output.name}.partial")
    network.bfloat16().save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    partial.rename(output)


if __name__ == "__main__":
    typer.run(adapt)
