"""How much of a summary a reference or its source shares: ROUGE-L and BERTScore precision."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import regex

from counterpoint.evaluation.measures.scorer_models import load_scorer, scorer_identity
from counterpoint.evaluation.measures.tools import Inputs, Tools, reference, source, units
from counterpoint.evaluation.runs import Metric, SystemRun
from counterpoint.models.hub import locate, read_config

ROUGE_L = Metric("rouge_l", "ROUGE-L")
BERT_P_REFERENCE = Metric("bert_p_reference", "BERT-P against the reference")
BERT_P_SOURCE = Metric("bert_p_source", "BERT-P against the source")
BERT_BATCH = 16


class AnyScript:
    """A tokenizer for rouge-score that keeps every script.

    The library's tokenizer deletes all but a-z and digits. On ASCII text the two are equal.
    """

    def __init__(self) -> None:
        from nltk.stem.porter import PorterStemmer

        self._stem = PorterStemmer().stem

    def tokenize(self, text: str) -> list[str]:
        """Return the lower-cased words, with English ones stemmed."""
        words = units(regex.sub(r"[^\p{L}\p{M}\p{N}]+", " ", unicodedata.normalize("NFC", text).lower()))
        return [self._stem(word) if len(word) > 3 and word.isascii() else word for word in words]


def rouge_l(answer: str, gold: str) -> float:
    """Return the ROUGE-L F-measure of an answer against a gold text."""
    from rouge_score.rouge_scorer import RougeScorer

    return float(RougeScorer(["rougeL"], tokenizer=AnyScript()).score(gold, answer)["rougeL"].fmeasure)


def rouge(runs: Sequence[SystemRun], tools: Tools) -> None:
    """Add each answer's ROUGE-L, in the rows that have a reference."""
    for run in runs:
        scores = {}
        for index, row, prediction in run.answers():
            if reference(row):
                scores[index] = rouge_l(prediction["text"], reference(row))
        run.add(ROUGE_L, scores)


def bertscore(runs: Sequence[SystemRun], tools: Tools) -> None:
    """Add each answer's BERTScore precision, against the row's reference and against its source."""
    pairs: dict[tuple[SystemRun, Metric], dict[int, Inputs]] = {}
    distinct: set[Inputs] = set()
    for run in runs:
        for metric, target in ((BERT_P_REFERENCE, reference), (BERT_P_SOURCE, source)):
            pairs[run, metric] = {
                index: (prediction["text"], target(row))
                for index, row, prediction in run.answers()
                if target(row).strip()
            }
            distinct.update(pair for pair in pairs[run, metric].values() if pair[0].strip())
    # Sorted by what they are compared with, so that a batch embeds each long source once.
    wanted = sorted(distinct, key=lambda pair: pair[::-1])
    identity = scorer_identity("BERTScore", tools.scorers.bertscore_model, runs)
    settings = identity, tools.scorers.bertscore_layer
    scores = tools.remembered("bertscore", settings, wanted, partial(_precisions, tools=tools))
    for (run, metric), rows in pairs.items():
        run.add(metric, {index: scores.get(pair, 0.0) for index, pair in rows.items()})


def _precisions(pairs: list[Inputs], tools: Tools) -> Iterator[float]:
    from bert_score import BERTScorer
    from bert_score.utils import model2layers

    model, layer = tools.scorers.bertscore_model, tools.scorers.bertscore_layer
    config = read_config(locate(model), None, False)
    if layer is None:
        layer = model2layers.get(model) or model2layers.get(Path(model).name) or config.num_hidden_layers
    scorer = load_scorer(model, BERTScorer, num_layers=layer, batch_size=4, nthreads=0, device=tools.device)
    # Some tokenizers state no limit, and the library cuts at whatever they state.
    scorer._tokenizer.model_max_length = min(
        scorer._tokenizer.model_max_length, config.max_position_embeddings
    )
    for start in range(0, len(pairs), BERT_BATCH):
        answers, others = zip(*pairs[start : start + BERT_BATCH], strict=True)
        yield from scorer.score(list(answers), list(others), batch_size=4)[0].tolist()
