"""The measures by name, and which of them each task gets."""

from collections.abc import Callable, Sequence

from counterpoint.errors import InputError
from counterpoint.evaluation.config import Scorers
from counterpoint.evaluation.measures import answers, entailment, judged, language, overlap, scored, variety
from counterpoint.evaluation.measures.tools import Tools
from counterpoint.evaluation.runs import Cell
from counterpoint.evaluation.tasks import MAX_TOKENS, Task

Measure = Callable[[Sequence[Cell], Tools], None]

MEASURES: dict[str, Measure] = {
    "match": answers.match,
    **dict.fromkeys(("substring", "squad_exact", "squad_f1"), answers.papers_match),
    "accuracy": scored.accuracy,
    "bits": scored.bits_per_byte,
    "rouge": overlap.rouge,
    "bertscore": overlap.bertscore,
    "entailment": entailment.entailment,
    "diversity": variety.diversity,
    "coherence": variety.coherence,
    "mauve": variety.mauve,
    "language": language.same_language,
    "judge": judged.preference,
    "facts": judged.facts,
    "entities": judged.entities,
}
DEFAULTS = {
    "qa": ["match"],
    "summary": ["rouge", "bertscore", "entailment"],
    "choice": ["accuracy"],
    "likelihood": ["bits"],
    "open": ["diversity", "coherence", "mauve"],
    "long": ["rouge", "entailment", "language"],
}
SCORER_MODELS = {
    "bertscore": "bertscore_model",
    "entailment": "entailment_model",
    "coherence": "embedding_model",
    "mauve": "mauve_model",
}
BY_ENDPOINT = ("judge", "facts", "entities")


def measures_of(task: Task, scorers: Scorers) -> list[str]:
    kind = task.dataset.task
    generates = kind in MAX_TOKENS
    if (chosen := task.settings.measures) is None:
        judged = (BY_ENDPOINT if kind == "long" else ["judge"]) if scorers.judge_url and generates else []
        chosen = [*DEFAULTS[kind], *judged]
    chosen = [name.strip() for names in chosen for name in names.split(",")]
    fitting = [name for name in MEASURES if name not in ("accuracy", "bits")] if generates else DEFAULTS[kind]
    if unfit := [name for name in chosen if name not in fitting]:
        raise InputError(
            f"{task.dataset.name} ({kind}) has no measure {unfit[0]!r}. Use {', '.join(fitting)}."
        )
    if set(chosen) & set(BY_ENDPOINT) and not (scorers.judge_url and scorers.judge_model):
        raise InputError("Judging, facts and entities need an endpoint. Give --judge-url and --judge-model.")
    return chosen
