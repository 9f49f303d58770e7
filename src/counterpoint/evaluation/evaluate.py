"""`eval`: predicts with each system, measures, and reports."""

from collections import Counter
from pathlib import Path

from counterpoint.batch.cluster import Cluster
from counterpoint.errors import InputError
from counterpoint.evaluation.config import Evaluation
from counterpoint.evaluation.folder import link_baselines, opened
from counterpoint.evaluation.measures import MEASURES, SCORER_MODELS, measures_of
from counterpoint.evaluation.measures.custom import add_own, load_metric
from counterpoint.evaluation.measures.diagnostics import add_diagnostics
from counterpoint.evaluation.measures.tools import Tools
from counterpoint.evaluation.predictions import predict
from counterpoint.evaluation.results import Results, check_comparison
from counterpoint.evaluation.runs import Cell
from counterpoint.evaluation.systems import Stage, by_models, in_loading_order, ready_systems
from counterpoint.evaluation.tasks import load_task
from counterpoint.models.hub import locate, read_config
from counterpoint.models.loading import choose_device
from counterpoint.scale.vllm.support import no_scoring


def evaluate(
    evaluation: Evaluation, output: Path, *, retry_errors: bool = False, cluster: Cluster | None = None
) -> Results:
    """Whatever can be refused is refused before the first model loads."""
    if not evaluation.data:
        raise InputError("Name at least one data file.")
    scorers, comparison = evaluation.scorers, evaluation.comparison
    systems, baseline = ready_systems(evaluation)
    own_metrics = [load_metric(spec) for spec in scorers.metrics]
    with opened(output) as folder:
        tasks = [load_task(settings) for settings in evaluation.data]
        names = Counter(task.dataset.name.casefold() for task in tasks)
        if twins := [task for task in tasks if names[task.dataset.name.casefold()] > 1]:
            raise InputError(
                f"{twins[0].settings.path} and {twins[1].settings.path} would both be named "
                f"{twins[0].dataset.name}. Rename one, or give it a name in a YAML file."
            )
        check_comparison([task.dataset for task in tasks], comparison)
        scored = any(task.dataset.task in ("choice", "likelihood") for task in tasks)
        if scored and any(system.loading.get("backend") == "vllm" for system in systems):
            raise no_scoring()
        measures = {task.dataset: measures_of(task, scorers) for task in tasks}
        for name in SCORER_MODELS.keys() & {name for own in measures.values() for name in own}:
            read_config(locate(getattr(scorers, SCORER_MODELS[name])), None, False)
        asks = {(task.dataset, system.name): task.asks(system) for task in tasks for system in systems}

        stage = Stage(output, cluster, comparison.together)
        groups = by_models(systems) if stage.together else [[own] for own in in_loading_order(systems)]
        done = {
            (dataset, cell.system.name): cell
            for group in groups
            for dataset in measures
            for cell in predict(
                dataset, [(own, asks[dataset, own.name]) for own in group], stage, retry_errors
            )
        }
        stage.clear()
        cells: list[Cell] = [done[key] for key in asks]
        link_baselines(cells, baseline)

        tools = Tools(scorers, output, choose_device(baseline.loading.get("device")))
        for name, measure in MEASURES.items():
            if wanting := [cell for cell in cells if name in measures[cell.dataset]]:
                measure(wanting, tools)
        for cell in cells:
            add_diagnostics(cell)
        for name, function in own_metrics:
            add_own(cells, name, function)
        return folder.publish(cells, baseline, comparison, evaluation.model_dump(mode="json"))
