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
from counterpoint.evaluation.measures.scorer_models import load_scorer, scorer_identity
from counterpoint.evaluation.measures.tools import Inputs, Tools, asked
from counterpoint.evaluation.runs import LEAST_CORPUS, Corpus, Metric, SystemRun
from counterpoint.words import UNSPACED

DIVERSITY = Metric("diversity", "diversity")
REPETITION = Metric("repetition", "repeated 4-grams", better=-1)
COHERENCE = Metric("coherence", "coherence", bounds=(-1, 1))
MAUVE = Metric("mauve", "MAUVE")
MAUVE_TOKENS = 128
STEADY_MAUVE_ROWS = 1000


def distinct_share(text: str, size: int) -> float:
    """Return the share of the n-grams of `size` words that are distinct. It is 1 if the text has none."""
    words = regex.findall(rf"[{UNSPACED}]|[^\s{UNSPACED}]+", text)
    grams = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
    return len(set(grams)) / len(grams) if grams else 1.0


def text_diversity(text: str) -> float:
    """Return the product of the distinct shares of 2-, 3- and 4-grams. It is 0 for an empty text."""
    return math.prod(distinct_share(text, size) for size in (2, 3, 4)) if text.strip() else 0.0


def diversity(runs: Sequence[SystemRun], tools: Tools) -> None:
    """Add each answer's diversity, and the share of its 4-grams that repeat."""
    for run in runs:
        run.add_each(DIVERSITY, lambda _, prediction: text_diversity(prediction["text"]))
        run.add_each(REPETITION, lambda _, prediction: 1 - distinct_share(prediction["text"], 4))


def coherence(runs: Sequence[SystemRun], tools: Tools) -> None:
    """Add the cosine between the sentence embeddings of each prompt and its continuation."""
    pairs: dict[SystemRun, dict[int, Inputs]] = {}
    wanted: list[Inputs] = []
    for run in runs:
        pairs[run] = {
            index: (asked(row), prediction["text"]) for index, row, prediction in run.answers() if asked(row)
        }
        wanted += [pair for pair in pairs[run].values() if pair[1].strip()]
    settings = scorer_identity("coherence", tools.scorers.embedding_model, runs)
    scores = tools.remembered("coherence", settings, wanted, functools.partial(_cosines, tools=tools))
    for run, rows in pairs.items():
        run.add(COHERENCE, {index: scores.get(pair, 0.0) for index, pair in rows.items()})


def _cosines(pairs: list[Inputs], tools: Tools) -> Iterator[float]:
    from sentence_transformers import SentenceTransformer

    model = load_scorer(tools.scorers.embedding_model, SentenceTransformer, device=tools.device)
    for pair in pairs:
        prompt, text = model.encode(list(pair), normalize_embeddings=True, show_progress_bar=False)
        yield float(prompt @ text)


def mauve(runs: Sequence[SystemRun], tools: Tools) -> None:
    """Add MAUVE, which says how alike a system's texts and the references are as whole sets."""
    pairs: dict[SystemRun, dict[int, tuple[str, str]]] = {}
    wanted: list[Inputs] = []
    for run in runs:
        rows = {
            index: (row.reference, prediction["text"])
            for index, row, prediction in run.answers()
            if row.reference
        }
        if len(rows) >= LEAST_CORPUS:
            pairs[run] = rows
            for human, written in rows.values():
                wanted += [(human,), (written,)]
    if not pairs:
        warn(f"MAUVE is left out: it needs {LEAST_CORPUS} rows or more with a reference.")
        return
    fewest = min(map(len, pairs.values()))
    if fewest < STEADY_MAUVE_ROWS:
        warn(f"MAUVE is unsteady and too high on few rows. Its authors use thousands, not {fewest}.")
    settings = scorer_identity("MAUVE", tools.scorers.mauve_model, runs)
    features = tools.remembered("mauve", settings, wanted, functools.partial(_features, tools=tools))

    def statistic(rows: dict[int, tuple[str, str]], sample: tuple[int, ...]) -> float:
        references, answers = zip(*(rows[index] for index in sample), strict=True)
        if not any(text.strip() for text in answers):
            return 0.0
        human = np.array([features[text,] for text in references], np.float32)
        written = np.array([features[text,] for text in answers], np.float32)
        return mauve_of(human, written)

    for run, rows in pairs.items():
        run.columns[MAUVE] = Corpus(frozenset(rows), functools.cache(functools.partial(statistic, rows)))


def mauve_of(human: np.ndarray, written: np.ndarray) -> float:
    """Return the MAUVE of two sets of texts, each given as [texts, features]."""
    from mauve import compute_mauve

    with _quiet_faiss():
        return float(compute_mauve(p_features=human, q_features=written).mauve)


def _features(texts: list[Inputs], tools: Tools) -> Iterator[list[float]]:
    """The last hidden state at each text's last token."""
    name = tools.scorers.mauve_model
    tokenizer = load_scorer(name, AutoTokenizer.from_pretrained)
    model = load_scorer(name, AutoModel.from_pretrained, dtype=torch.float32).to(tools.device).eval()
    for (text,) in texts:
        tokens = tokenizer.encode(text, truncation=True, max_length=MAUVE_TOKENS) or [tokenizer.eos_token_id]
        with torch.inference_mode():
            states = model(torch.tensor([tokens], device=tools.device)).last_hidden_state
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
