"""Continues a model's training on German articles, to make a language-adapted model that forgot little."""

import json
from pathlib import Path

import typer
from continue_training import Recipe, continue_training

# The articles after these are held out.
TRAINING_ARTICLES = 600
# At 1e-3, batches this small make the German loss rise.
LEARNING_RATE = 3e-4


def adapt(
    articles: Path, output: Path, model: str = "HuggingFaceTB/SmolLM2-135M", steps: int = 80, seed: int = 0
) -> None:
    """Train all weights of the model on a JSON Lines file of articles, and save it into the output folder."""
    texts = [json.loads(line)["text"] for line in articles.read_bytes().splitlines()[:TRAINING_ARTICLES]]
    continue_training(model, texts, Recipe(steps, LEARNING_RATE, window=256, seed=seed), output)


if __name__ == "__main__":
    typer.run(adapt)
