"""Open-ended text: diversity, repetition, coherence and MAUVE."""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import regex
import torch
from transformers import AutoModel, AutoTokenizer

from counterpoint.errors import warn
from counterpoint.evaluation.measures.tools import (
    UNSPACED,
    Inputs,
    Tools,
    asked,
    load_scorer,
    scorer_identity,
)
from counterpoint.evaluation.runs import LEAST_CORPUS, Cell, Corpus, Metric

DIVERSITY = Metric("diversity", "diversity")
REPETITION = Metric("repetition", "repeated 4-grams", better=-1)
COHERENCE = Metric("coherence", "coherence")
MAUVE = Metric("mauve", "MAUVE")
MAUVE_TOKENS = 128
STEADY_MAUVE_ROWS = 1000


def distinct_share(text: str, size: int) -> float:
    """Distinct n-grams over all n-grams. A text too short to have any repeats none."""
    words = regex.findall(rf"[{UNSPACED}]|[^\s{UNSPACED}]+", text)
    grams = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
    return len(set(grams)) / len(grams) if grams else 1.0


def text_diversity(text: str) -> float:
    return math.prod(distinct_share(text, size) for size in (2, 3, 4)) if text.strip() else 0.0


def diversity(cells: Sequence[Cell], tools: Tools) -> None:
    for cell in cells:
        cell.add_each(DIVERSITY, lambda _, found: text_diversity(found["text"]))
        cell.add_each(REPETITION, lambda _, found: 1 - distinct_share(found["text"], 4))


def coherence(cells: Sequence[Cell], tools: Tools) -> None:
    name = tools.scorers.embedding_model

    def cosines(pairs: list[Inputs]) -> Iterator[float]:
        from sentence_transformers import SentenceTransformer

        model = load_scorer(name, lambda own: SentenceTransformer(own, device=tools.device))
        for pair in pairs:
            prompt, text = model.encode(list(pair), normalize_embeddings=True, show_progress_bar=False)
            yield float(prompt @ text)

    pairs = {
        cell: {i: (asked(row), found["text"]) for i, row, found in cell.answers() if asked(row)}
        for cell in cells
    }
    wanted = [pair for own in pairs.values() for pair in own.values() if pair[1].strip()]
    scores = tools.remembered("coherence", scorer_identity("coherence", name, cells), wanted, cosines)
    for cell, own in pairs.items():
        cell.add(COHERENCE, {index: scores.get(pair, 0.0) for index, pair in own.items()})


def mauve(cells: Sequence[Cell], tools: Tools) -> None:
    texts = {
        cell: {index: (row.reference, found["text"]) for index, row, found in cell.answers() if row.reference}
        for cell in cells
    }
    if not (texts := {cell: own for cell, own in texts.items() if len(own) >= LEAST_CORPUS}):
        warn(f"MAUVE is left out: it needs {LEAST_CORPUS} rows or more with a reference.")
        return
    if (fewest := min(map(len, texts.values()))) < STEADY_MAUVE_ROWS:
        warn(f"MAUVE is unsteady and too high on few rows. Its authors use thousands, not {fewest}.")
    wanted = [(text,) for own in texts.values() for pair in own.values() for text in pair]
    settings = scorer_identity("MAUVE", tools.scorers.mauve_model, cells)
    features = tools.remembered("mauve", settings, wanted, lambda missing: _features(missing, tools))

    def statistic(own: dict[int, tuple[str, str]], rows: tuple[int, ...]) -> float:
        if not any(own[row][1].strip() for row in rows):
            return 0.0
        return mauve_of(
            *(np.array([features[own[row][side],] for row in rows], np.float32) for side in (0, 1))
        )

    for cell, own in texts.items():
        cell.columns[MAUVE] = Corpus(frozenset(own), functools.cache(functools.partial(statistic, own)))


def mauve_of(human: np.ndarray, written: np.ndarray) -> float:
    from mauve import compute_mauve

    with _quiet_faiss():
        return float(compute_mauve(p_features=human, q_features=written).mauve)


def _features(texts: list[Inputs], tools: Tools) -> Iterator[list[float]]:
    """The last hidden state at each text's last token."""
    name = tools.scorers.mauve_model
    tokenizer = load_scorer(name, AutoTokenizer.from_pretrained)
    model = load_scorer(name, lambda own: AutoModel.from_pretrained(own, dtype=torch.float32)).to(
        tools.device
    )
    for (text,) in texts:
        tokens = tokenizer.encode(text, truncation=True, max_length=MAUVE_TOKENS) or [tokenizer.eos_token_id]
        with torch.inference_mode():
            states = model.eval()(torch.tensor([tokens], device=tools.device)).last_hidden_state
        yield states[0, -1].tolist()


@contextmanager
def _quiet_faiss() -> Iterator[None]:
    """faiss prints a warning of few points from C for every resample. Ours is given once."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
