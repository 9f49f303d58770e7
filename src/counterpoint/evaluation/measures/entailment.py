"""Whether a source supports an answer, by an entailment model. It is like AlignScore only in form."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from counterpoint.errors import InputError
from counterpoint.evaluation.measures.scorer_models import load_scorer, scorer_identity
from counterpoint.evaluation.measures.tools import Inputs, Tools, all_inputs, source, units
from counterpoint.evaluation.runs import Metric, SystemRun
from counterpoint.sentences import sentences

ENTAILMENT = Metric("entailment", "entailment by the source")
CHUNK_TOKENS = 350
OVERLAP_TOKENS = 50
MAX_TOKENS = 512
CLOSEST_SENTENCES = 3
SUPPORT_LABELS = ("entailment", "entailed", "supported", "consistent")


def entailment(runs: Sequence[SystemRun], tools: Tools) -> None:
    """Add the mean, over each answer's sentences, of the probability that the row's source entails them."""
    claims: dict[SystemRun, dict[int, list[Inputs]]] = {run: {} for run in runs}
    for run in runs:
        for index, row, prediction in run.answers():
            text = source(row)
            if text:
                claims[run][index] = [(text, claim) for claim in sentences(prediction["text"])]
    if not any(claims.values()):
        return
    settings = scorer_identity("entailment", tools.scorers.entailment_model, runs)
    settings += f" closest={CLOSEST_SENTENCES}"
    scores = tools.remembered("entailment", settings, all_inputs(claims), partial(_support, tools=tools))
    for run, rows in claims.items():
        means = {}
        for index, pairs in rows.items():
            means[index] = fmean(scores[pair] for pair in pairs) if pairs else 0.0
        run.add(ENTAILMENT, means)


def _support(pairs: list[Inputs], tools: Tools) -> Iterator[float]:
    """For each source and sentence: the probability of entailment by the part that supports it best."""
    name = tools.scorers.entailment_model
    tokenizer = load_scorer(name, AutoTokenizer.from_pretrained)
    model = load_scorer(name, AutoModelForSequenceClassification.from_pretrained, dtype=torch.float32)
    model.to(tools.device).eval()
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
    candidates = sentences(text)
    words = set(units(claim.lower()))
    shared = [len(words.intersection(units(sentence.lower()))) for sentence in candidates]
    ranked = sorted(range(len(candidates)), key=lambda index: -shared[index])
    closest = [candidates[index] for index in sorted(ranked[:CLOSEST_SENTENCES])]
    return [*closest, " ".join(closest)] if closest else []


def support_label(name: str, labels: dict[str, int]) -> int:
    """Return the index of the label that means "supported", among the `label2id` of the model `name`."""
    known = {label.lower(): int(index) for label, index in labels.items()}
    for label in SUPPORT_LABELS:
        if label in known:
            return known[label]
    # MiniCheck's checkpoints have two unnamed labels, of which the second means supported.
    if known.keys() in ({"0", "1"}, {"label_0", "label_1"}) and "minicheck" in name.lower():
        return 1
    raise InputError(f"{name} has no label for entailment among {', '.join(labels)}. Choose an NLI model.")


def _chunks(tokenizer: Any, text: str, size: int) -> Iterator[str]:
    """Overlapping parts of the text, of `size` tokens each."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    spans = encoded["offset_mapping"]
    overlap = size * OVERLAP_TOKENS // CHUNK_TOKENS
    for start in range(0, max(len(spans) - overlap, min(len(spans), 1)), size - overlap):
        yield text[spans[start][0] : spans[start : start + size][-1][1]]
