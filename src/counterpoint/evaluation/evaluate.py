"""`eval`: predicts with each system, measures, and reports."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from counterpoint.backends.registry import backend_of
from counterpoint.batch.cluster import Cluster
from counterpoint.errors import InputError
from counterpoint.evaluation.config import Evaluation, System
from counterpoint.evaluation.folder import opened
from counterpoint.evaluation.loading import load_task
from counterpoint.evaluation.measures import apply_measures, measures_of
from counterpoint.evaluation.measures.checking import add_checking
from counterpoint.evaluation.measures.custom import add_custom, load_metric
from counterpoint.evaluation.measures.diagnostics import add_diagnostics
from counterpoint.evaluation.measures.scorer_models import SCORER_MODELS, fit_scorers
from counterpoint.evaluation.measures.tools import Tools
from counterpoint.evaluation.predictions import predict
from counterpoint.evaluation.results import Results, check_comparison
from counterpoint.evaluation.runs import Dataset, SystemRun
from counterpoint.evaluation.systems import Stage, by_models, in_loading_order
from counterpoint.evaluation.tasks import MAX_TOKENS, Task
from counterpoint.models.hub import locate, read_config
from counterpoint.models.loading import choose_device


def evaluate(
    evaluation: Evaluation, output: Path, *, retry_errors: bool = False, cluster: Cluster | None = None
) -> Results:
    """Runs an evaluation in the folder `output`, and returns what its `results.json` holds.

    Predictions that the folder has are reused, except failed ones with `retry_errors`. With `cluster`, the
    rest are made on Ray. Whatever can be refused is refused before the first model loads.
    """
    if not evaluation.data:
        raise InputError("Name at least one data file.")
    comparison = evaluation.comparison
    custom_metrics = [load_metric(spec) for spec in evaluation.scorers.metrics]
    with opened(output) as folder:
        systems = folder.ready_systems(evaluation)
        tasks = [load_task(data, released_defaults=folder.released_defaults) for data in evaluation.data]
        _check_names(tasks)
        check_comparison([task.dataset for task in tasks], comparison)
        scored = any(task.dataset.task not in MAX_TOKENS for task in tasks)
        if scored and not all(backend_of(system.loading).can_score for system in systems):
            raise InputError("This backend does no scoring of given text. Use the default backend.")
        measures = {task.dataset: measures_of(task, evaluation.scorers) for task in tasks}
        evaluation = _with_scorers_for(measures, evaluation)

        runs = _predict_all(tasks, systems, Stage(output, cluster, comparison.together), retry_errors)
        runs = folder.compared(runs, comparison)

        tools = Tools(evaluation.scorers, output, choose_device(systems[0].loading.get("device")))
        named = {task.dataset for task in tasks if task.settings.measures is not None}
        apply_measures(runs, measures, named, tools)
        for run in runs:
            add_diagnostics(run)
            add_checking(run)
        for name, function in custom_metrics:
            add_custom(runs, name, function)
        return folder.publish(runs, comparison, evaluation.model_dump(mode="json"))


def _check_names(tasks: Sequence[Task]) -> None:
    first_named: dict[str, Task] = {}
    for task in tasks:
        twin = first_named.setdefault(task.dataset.name.casefold(), task)
        if twin is not task:
            raise InputError(
                f"{twin.settings.path} and {task.settings.path} would both be named "
                f"{twin.dataset.name}. Rename one, or give it a name in a YAML file."
            )


def _with_scorers_for(measures: Mapping[Dataset, Sequence[str]], evaluation: Evaluation) -> Evaluation:
    """Chooses the scorer models that suit the data, and checks that they exist."""
    scorers = fit_scorers(evaluation.scorers, measures)
    for measure, setting in SCORER_MODELS.items():
        if any(measure in names for names in measures.values()):
            read_config(locate(getattr(scorers, setting)), None, False)
    return evaluation.model_copy(update={"scorers": scorers})


def _predict_all(
    tasks: Sequence[Task], systems: Sequence[System], stage: Stage, retry_errors: bool
) -> list[SystemRun]:
    """Every system's run on every data set, in the user's order. Each model is loaded once."""
    asks = {(task.dataset, system.name): task.asks(system) for task in tasks for system in systems}
    groups = by_models(systems) if stage.together else [[system] for system in in_loading_order(systems)]
    done = {}
    for group in groups:
        for task in tasks:
            wanted = [(system, asks[task.dataset, system.name]) for system in group]
            for run in predict(task.dataset, wanted, stage, retry_errors):
                done[task.dataset, run.system.name] = run
    stage.clear()
    return [done[key] for key in asks]
