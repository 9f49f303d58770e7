"""Whether a source supports an answer, by an entailment model. It is like AlignScore only in form."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from counterpoint.checking.verifiers import has_unnamed_labels, support_label, token_chunks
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
    label = entailment_label(name, model.config.label2id)
    limit = min(tokenizer.model_max_length, model.config.max_position_embeddings, MAX_TOKENS)
    for text, claim in pairs:
        best = 0.0
        size = limit * CHUNK_TOKENS // MAX_TOKENS
        places = token_chunks(tokenizer, text, size, size * OVERLAP_TOKENS // CHUNK_TOKENS)
        chunks = [text[start:end] for start, end in places]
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


def entailment_label(name: str, labels: dict[str, int]) -> int:
    """Return the index of the label that means "supported", among the `label2id` of the model `name`."""
    label = support_label(labels)
    if label is not None:
        return label
    # MiniCheck's checkpoints have two unnamed labels, of which the second means supported.
    if has_unnamed_labels(labels) and "minicheck" in name.lower():
        return 1
    raise InputError(f"{name} has no label for entailment among {', '.join(labels)}. Choose an NLI model.")
