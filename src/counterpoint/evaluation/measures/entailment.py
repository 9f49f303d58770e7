"""Whether a source supports an answer, by an entailment model. It is like AlignScore only in form."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from counterpoint.errors import InputError
from counterpoint.evaluation.measures.tools import Inputs, Tools, load_scorer, scorer_identity, source, units
from counterpoint.evaluation.runs import Cell, Metric
from counterpoint.sentences import sentences

ENTAILMENT = Metric("entailment", "entailment by the source")
CHUNK_TOKENS = 350
OVERLAP_TOKENS = 50
MAX_TOKENS = 512
CLOSEST_SENTENCES = 3
SUPPORT_LABELS = ("entailment", "entailed", "supported", "consistent")


def entailment(cells: Sequence[Cell], tools: Tools) -> None:
    claims = {
        cell: {
            index: [(source(row), claim) for claim in sentences(found["text"])]
            for index, row, found in cell.answers()
            if source(row)
        }
        for cell in cells
    }
    wanted = [pair for own in claims.values() for pairs in own.values() for pair in pairs]
    if not any(claims.values()):
        return
    settings = scorer_identity("entailment", tools.scorers.entailment_model, cells)
    settings += f" closest={CLOSEST_SENTENCES}"
    scores = tools.remembered("entailment", settings, wanted, lambda missing: _support(missing, tools))
    for cell, own in claims.items():
        cell.add(
            ENTAILMENT, {index: fmean([scores[p] for p in pairs] or [0]) for index, pairs in own.items()}
        )


def _support(pairs: list[Inputs], tools: Tools) -> Iterator[float]:
    """For each source and sentence: the probability of entailment by the part that supports it best."""
    name = tools.scorers.entailment_model
    tokenizer = load_scorer(name, AutoTokenizer.from_pretrained)
    load = AutoModelForSequenceClassification.from_pretrained
    model = load_scorer(name, lambda own: load(own, dtype=torch.float32)).to(tools.device).eval()
    label = support_label(name, model.config.label2id)
    limit = min(tokenizer.model_max_length, model.config.max_position_embeddings, MAX_TOKENS)
    for text, claim in pairs:
        best = 0.0
        chunks = _chunks(tokenizer, text, limit * CHUNK_TOKENS // MAX_TOKENS)
        for part in dict.fromkeys([*chunks, *_closest(text, claim)]):
            inputs = tokenizer(part, claim, truncation=True, max_length=limit, return_tensors="pt")
            with torch.inference_mode():
                best = max(best, float(model(**inputs.to(tools.device)).logits[0].softmax(-1)[label]))
        yield best


def _closest(text: str, claim: str) -> list[str]:
    """The sentences that share most words with the claim, alone and together.

    NLI models learn from short premises, and often miss even a copied sentence in a long one.
    """
    own, words = sentences(text), set(units(claim.lower()))
    ranked = sorted(range(len(own)), key=lambda index: -len(words.intersection(units(own[index].lower()))))
    closest = [own[index] for index in sorted(ranked[:CLOSEST_SENTENCES])]
    return [*closest, " ".join(closest)] if closest else []


def support_label(name: str, labels: dict[str, int]) -> int:
    known = {label.lower(): int(index) for label, index in labels.items()}
    if found := [known[label] for label in SUPPORT_LABELS if label in known]:
        return found[0]
    # MiniCheck's checkpoints have two unnamed labels, of which the second means supported.
    if known.keys() in ({"0", "1"}, {"label_0", "label_1"}) and "minicheck" in name.lower():
        return 1
    raise InputError(f"{name} has no label for entailment among {', '.join(labels)}. Choose an NLI model.")


def _chunks(tokenizer: Any, text: str, size: int) -> Iterator[str]:
    spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)[
        "offset_mapping"
    ]
    overlap = size * OVERLAP_TOKENS // CHUNK_TOKENS
    for start in range(0, max(len(spans) - overlap, min(len(spans), 1)), size - overlap):
        yield text[spans[start][0] : spans[start : start + size][-1][1]]
