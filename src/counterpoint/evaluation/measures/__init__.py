"""The measures by name, and which of them each task gets."""

from collections.abc import Callable, Collection, Mapping, Sequence

from counterpoint.errors import InputError
from counterpoint.evaluation.config import Scorers
from counterpoint.evaluation.measures import answers, entailment, judged, language, overlap, scored, variety
from counterpoint.evaluation.measures.tools import Tools
from counterpoint.evaluation.runs import LEAST_CORPUS, Dataset, SystemRun, group_by_dataset
from counterpoint.evaluation.tasks import MAX_TOKENS, Task
from counterpoint.evaluation.urls import check_judge_url

Measure = Callable[[Sequence[SystemRun], Tools], None]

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
BY_ENDPOINT = ("judge", "facts", "entities")
_NEEDS = {
    **dict.fromkeys(("match", "substring", "squad_exact", "squad_f1", "rouge"), "an answer or a reference"),
    "bertscore": "a reference or a context",
    "entailment": "a context",
    "coherence": "a question or a prompt",
    "mauve": f"a reference, in {LEAST_CORPUS} rows or more",
    "language": "answers that are long enough to tell their language",
    "judge": "two systems to compare",
    "facts": "a context, a reference or a fact_source",
}


def measures_of(task: Task, scorers: Scorers) -> list[str]:
    """The measures that the user named for a data set, or else its task's. Raises for an unfit one."""
    kind, chosen = task.dataset.task, task.settings.measures
    generates = kind in MAX_TOKENS
    if chosen is None:
        chosen = list(DEFAULTS[kind])
        if scorers.judge_url and generates:
            chosen += BY_ENDPOINT if kind == "long" else ["judge"]
    chosen = [name.strip() for names in chosen for name in names.split(",")]
    fitting = [name for name in MEASURES if name not in ("accuracy", "bits")] if generates else DEFAULTS[kind]
    has_gold = any(row.answers or row.reference or row.unanswerable for row in task.dataset.rows)
    for name in chosen:
        if name not in fitting:
            raise InputError(
                f"{task.dataset.name} ({kind}) has no measure {name!r}. Use {', '.join(fitting)}."
            )
        if task.settings.measures and _NEEDS.get(name) == _NEEDS["match"] and not has_gold:
            raise _scored_no_row(name, task.dataset)
    if set(chosen) & set(BY_ENDPOINT):
        if not (scorers.judge_url and scorers.judge_model):
            raise InputError(
                "Judging, facts and entities need an endpoint. Give --judge-url and --judge-model."
            )
        check_judge_url(scorers.judge_url)
    return chosen


def apply_measures(
    runs: Sequence[SystemRun],
    measures: Mapping[Dataset, Sequence[str]],
    named: Collection[Dataset],
    tools: Tools,
) -> None:
    """Adds each data set's `measures` to its runs.

    For the data sets in `named` the user chose them, so one that scores no row is an error.
    """
    for name, measure in MEASURES.items():
        wanting = [run for run in runs if name in measures[run.dataset]]
        if not wanting:
            continue
        before = {run: dict(run.columns) for run in wanting}
        measure(wanting, tools)
        for dataset, group in group_by_dataset(wanting).items():
            added = (
                column is not before[run].get(metric)
                for run in group
                for metric, column in run.columns.items()
            )
            # Failed rows and unreadable replies are reported in their own words.
            explained = any(run.unparsed.total() or not any(run.answers()) for run in group)
            if dataset in named and not any(added) and not explained:
                raise _scored_no_row(name, dataset)


def _scored_no_row(measure: str, dataset: Dataset) -> InputError:
    return InputError(
        f"The measure {measure} scores no row of {dataset.name}: it needs {_NEEDS.get(measure, 'answers')}. "
        "Name a column with --column, such as --column answer=NAME, or choose another measure."
    )
