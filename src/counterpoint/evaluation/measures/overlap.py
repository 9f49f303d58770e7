"""How much of a summary a reference or its source shares: ROUGE-L and BERTScore precision."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import regex

from counterpoint.evaluation.measures.tools import (
    Inputs,
    Tools,
    load_scorer,
    reference,
    scorer_identity,
    source,
    units,
)
from counterpoint.evaluation.runs import Cell, Metric
from counterpoint.models.hub import locate, read_config

ROUGE_L = Metric("rouge_l", "ROUGE-L")
BERT_P_REFERENCE = Metric("bert_p_reference", "BERT-P against the reference")
BERT_P_SOURCE = Metric("bert_p_source", "BERT-P against the source")
BERT_BATCH = 16


class AnyScript:
    """rouge-score's own tokenizer deletes all but a-z and digits. On ASCII text this one equals it."""

    def __init__(self) -> None:
        from nltk.stem.porter import PorterStemmer

        self._stem = PorterStemmer().stem

    def tokenize(self, text: str) -> list[str]:
        words = units(regex.sub(r"[^\p{L}\p{M}\p{N}]+", " ", unicodedata.normalize("NFC", text).lower()))
        return [self._stem(word) if len(word) > 3 and word.isascii() else word for word in words]


def rouge_l(answer: str, gold: str) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    return float(RougeScorer(["rougeL"], tokenizer=AnyScript()).score(gold, answer)["rougeL"].fmeasure)


def rouge(cells: Sequence[Cell], tools: Tools) -> None:
    for cell in cells:
        cell.add_each(
            ROUGE_L, lambda row, found: rouge_l(found["text"], reference(row)) if reference(row) else None
        )


def bertscore(cells: Sequence[Cell], tools: Tools) -> None:
    model = tools.scorers.bertscore_model
    pairs = {
        (cell, metric): {
            index: (found["text"], own(row)) for index, row, found in cell.answers() if own(row).strip()
        }
        for cell in cells
        for metric, own in ((BERT_P_REFERENCE, reference), (BERT_P_SOURCE, source))
    }
    # Sorted by what they are compared with, so that a batch embeds each long source once.
    wanted = sorted(
        {pair for own in pairs.values() for pair in own.values() if pair[0].strip()}, key=lambda p: p[::-1]
    )
    settings = scorer_identity("BERTScore", model, cells), tools.scorers.bertscore_layer
    scores = tools.remembered("bertscore", settings, wanted, lambda missing: _precisions(missing, tools))
    for (cell, metric), own in pairs.items():
        cell.add(metric, {index: scores.get(pair, 0.0) for index, pair in own.items()})


def _precisions(pairs: list[Inputs], tools: Tools) -> Iterator[float]:
    from bert_score import BERTScorer
    from bert_score.utils import model2layers

    model, layer = tools.scorers.bertscore_model, tools.scorers.bertscore_layer
    config = read_config(locate(model), None, False)
    if layer is None:
        layer = model2layers.get(model) or model2layers.get(Path(model).name) or config.num_hidden_layers
    scorer = load_scorer(
        model, lambda name: BERTScorer(name, layer, batch_size=4, nthreads=0, device=tools.device)
    )
    # Some tokenizers state no limit, and the library cuts at whatever they state.
    scorer._tokenizer.model_max_length = min(
        scorer._tokenizer.model_max_length, config.max_position_embeddings
    )
    for start in range(0, len(pairs), BERT_BATCH):
        answers, others = zip(*pairs[start : start + BERT_BATCH], strict=True)
        yield from scorer.score(list(answers), list(others), batch_size=4)[0].tolist()
