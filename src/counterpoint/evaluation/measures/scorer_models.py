"""Chooses and loads the models that score answers, such as BERTScore's encoder."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from counterpoint.batch.identity import weights_identity
from counterpoint.errors import InputError, warn
from counterpoint.evaluation.config import Scorers
from counterpoint.evaluation.measures.language import detected_language, stated_language
from counterpoint.evaluation.measures.tools import asked, source
from counterpoint.evaluation.runs import Dataset, SystemRun
from counterpoint.models.hub import loading, locate

# The setting that names each measure's model.
SCORER_MODELS = {
    "bertscore": "bertscore_model",
    "entailment": "entailment_model",
    "coherence": "embedding_model",
    "mauve": "mauve_model",
}
MULTILINGUAL = {
    "bertscore": "google-bert/bert-base-multilingual-cased",
    "entailment": "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli",
    "coherence": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "mauve": "Qwen/Qwen2.5-0.5B",
}
LANGUAGE_SAMPLE = 50
_ENGLISH_FAMILIES = re.compile(
    r"(^|[-_])((distil)?(ro)?berta?|deberta|bart|(distil)?gpt2|minilm2?|mpnet)\b", re.I
)
_OTHER_LANGUAGES = re.compile(
    r"multi|xlm|xnli|labse|german|chinese|japanese|korean|arabic|spanish|portug", re.I
)


def fit_scorers(scorers: Scorers, measures: Mapping[Dataset, Sequence[str]]) -> Scorers:
    """Return the settings with a multilingual model for each measure that meets text other than English.

    `measures` names each data set's measures. A model that the user chose is kept.
    """
    chosen = {}
    for dataset, names in measures.items():
        for name in SCORER_MODELS.keys() & names:
            if SCORER_MODELS[name] not in scorers.model_fields_set and other_languages(dataset):
                chosen[SCORER_MODELS[name]] = MULTILINGUAL[name]
    return scorers.model_copy(update=chosen)


def scorer_identity(measure: str, model: str, runs: Sequence[SystemRun]) -> str:
    """Return what identifies the model in the cache. Warn if it cannot read a data set's language."""
    name = Path(model).name
    if _ENGLISH_FAMILIES.search(name) and not _OTHER_LANGUAGES.search(name):
        for dataset in dict.fromkeys(run.dataset for run in runs):
            if other_languages(dataset):
                warn(
                    f"{model} knows only English, and {dataset.name} has text in "
                    f"{', '.join(other_languages(dataset))}, so its {measure} figures mean little. Choose a "
                    "multilingual scorer."
                )
    return weights_identity(model)


def load_scorer(model: str, load: Callable[..., Any], **arguments: Any) -> Any:
    """Return `load(model, **arguments)`. If that fails, raise an `InputError` that names the remedy."""
    with loading(model):
        return load(locate(model), **arguments)


@functools.lru_cache(maxsize=64)
def other_languages(dataset: Dataset) -> list[str]:
    """Return the languages besides English that the rows state, or else that a sample of them is in."""
    rows = [row for row in dataset.rows if not row.error]
    languages = {stated_language(row) for row in rows} - {None}
    if not languages:
        sample = []
        for row in rows[:LANGUAGE_SAMPLE]:
            with suppress(InputError):  # such a row has failed alone already
                sample.append(f"{asked(row)} {source(row)}"[:500])
        languages = {detected_language(" ".join(sample))}
    return sorted(code for code in languages if code and code != "en")
