"""Turns lm-eval's per-document metrics into the report's figures, aggregated as lm-eval aggregates them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from counterpoint.errors import warn
from counterpoint.evaluation.measures.scored import BITS_PER_BYTE
from counterpoint.evaluation.runs import Mean, Metric, SystemRun

# lm-eval does not say which metrics are shares, and its tasks give these from 0 to 1 or from 0 to 100.
SHARES = ("acc", "exact", "em", "f1", "rouge", "bleu")


def add_metrics(runs: Sequence[SystemRun], loaded: Mapping[str, Any]) -> None:
    """Add the metrics of one task or group to each system's run. `loaded` is from `TaskManager.load`."""
    values = {run: _values_by_metric(run) for run in runs}
    for name in dict.fromkeys(name for metrics in values.values() for name in metrics):
        rows = {run: values[run][name] for run in runs if values[run][name]}
        subtasks = {run.predictions[index]["subtask"] for run in rows for index in rows[run]}
        tasks = [loaded["tasks"][subtask] for subtask in sorted(subtasks)]
        unfiltered = name.partition(",")[0]
        if name == "bits_per_byte":
            for run in rows:
                sizes = {index: size for index, (_, size) in rows[run].items() if size}
                rates = {index: -rows[run][index][0] / math.log(2) / sizes[index] for index in sizes}
                run.columns[BITS_PER_BYTE] = Mean(rates, _weights(run, name, sizes, loaded))
        elif all(_is_mean(task, unfiltered) for task in tasks):
            # One scale for all systems, or their figures could not be compared.
            everything = [value for run in rows for value in rows[run].values()]
            metric = _metric(name, tasks[0].higher_is_better().get(unfiltered), everything)
            for run in rows:
                numbers = {index: float(value) for index, value in rows[run].items()}
                weights = _weights(run, name, dict.fromkeys(numbers, 1.0), loaded)
                run.columns[metric] = Mean(numbers, weights if len(set(weights.values())) > 1 else None)
        else:
            dataset = runs[0].dataset.name
            warn(f"{name} of {dataset} is not a mean over rows, so the paired report leaves it out.")


def _values_by_metric(run: SystemRun) -> dict[str, dict[int, Any]]:
    values: dict[str, dict[int, Any]] = defaultdict(dict)
    for index, _, sample in run.answers():
        for name, value in sample["metrics"].items():
            is_missing = value is None or (isinstance(value, float) and math.isnan(value))
            if not is_missing:
                values[name][index] = value
    return values


def _is_mean(task: Any, metric: str) -> bool:
    # lm-eval takes the mean of a metric that has no aggregation.
    aggregation = task.aggregation().get(metric)
    return aggregation is None or getattr(aggregation, "__name__", "") in ("mean", "nanmean")


def _metric(name: str, higher_is_better: bool | None, values: Sequence[float]) -> Metric:
    better = {True: 1, False: -1, None: 0}[higher_is_better]
    is_share = name.startswith(SHARES) and min(values) >= 0 and max(values) <= 100
    if set(values) == {0, 100} or (is_share and max(values) > 1):
        return Metric(name, name, better, fraction=False, bounds=(0, 100))
    return Metric(name, name, better, fraction=is_share or set(values) <= {0, 1})


def _weights(
    run: SystemRun, name: str, sizes: Mapping[int, float], loaded: Mapping[str, Any]
) -> dict[int, float]:
    """Each row's weight in the figure. Within its subtask a row weighs its size."""
    group = next(iter(loaded["groups"].values()), None)
    rules = [rule for rule in (group and group.aggregate_metric_list) or [] if _applies(rule, name)]
    if not rules:
        return dict(sizes)
    documents = Counter(sample["subtask"] for sample in run.predictions)
    totals: dict[str, float] = defaultdict(float)
    for index, size in sizes.items():
        totals[run.predictions[index]["subtask"]] += size
    weights = {}
    for index, size in sizes.items():
        subtask = run.predictions[index]["subtask"]
        weights[index] = size * (documents[subtask] if rules[-1].weight_by_size else 1) / totals[subtask]
    return weights


def _applies(rule: Any, name: str) -> bool:
    """Whether an entry of a group's `aggregate_metric_list` covers the metric, named as METRIC,FILTER."""
    metric, _, filter_name = name.partition(",")
    return rule.metric == metric and (rule.filter_list is None or (filter_name or "none") in rule.filter_list)
