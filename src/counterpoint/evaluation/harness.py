"""`harness`: runs lm-evaluation-harness's tasks under each system, into the paired report."""

import hashlib
import json
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager

from counterpoint.batch.identity import digest
from counterpoint.datasets.output import Journal, json_line, write_text
from counterpoint.datasets.rows import Row
from counterpoint.errors import InputError, first_line, warn
from counterpoint.evaluation.config import DataSettings, Evaluation, System
from counterpoint.evaluation.folder import link_baselines, opened
from counterpoint.evaluation.harness_model import CounterpointLM
from counterpoint.evaluation.measures.scored import BITS_PER_BYTE
from counterpoint.evaluation.results import Results, check_comparison
from counterpoint.evaluation.runs import Cell, Dataset, Mean, Metric
from counterpoint.evaluation.systems import Stage, file_name, identity, in_loading_order, ready_systems
from counterpoint.prompts.inline import read_delimiters

Sample = dict[str, Any]


@dataclass(frozen=True)
class Harness:
    tasks: Sequence[str]
    include_path: str | None = None
    limit: int | None = None
    shots: int | None = None
    chat: bool = False
    context_between: Sequence[str] = field(default_factory=list)


def plan_harness(
    tasks: Sequence[str], include_path: str | None, shared: DataSettings, systems: Sequence[System]
) -> Harness:
    """Refuses settings that would have no effect, as a task words its own prompts."""
    unused = shared.model_dump(
        exclude_defaults=True, exclude={"path", "limit", "shots", "chat", "context_between"}
    )
    for system in systems:
        unused |= system.model_dump(include={"template", "topic", "no_context"})
    if name := next((name for name, value in unused.items() if value), None):
        raise InputError(f"harness cannot apply {name} to lm-eval's tasks. Take it out of the YAML file.")
    stems: dict[str, str] = {}
    for task in tasks:
        if (twin := stems.setdefault(Path(task).stem.casefold(), task)) != task:
            raise InputError(f"{twin} and {task} would both be named {Path(task).stem}. Rename one.")
    return Harness(tasks, include_path, shared.limit, shared.shots, bool(shared.chat), shared.context_between)


def run_harness(harness: Harness, evaluation: Evaluation, output: Path) -> Results:
    if evaluation.comparison.together:
        raise InputError("harness runs one system at a time. Take together out of the YAML file.")
    systems, baseline = ready_systems(evaluation)
    delimiters = [read_delimiters(text) for text in harness.context_between]
    # lm-eval prints, and stdout is for results.
    with opened(output) as folder, redirect_stdout(sys.stderr):
        local = all(Path(name).is_file() for name in harness.tasks)
        manager = TaskManager(include_path=harness.include_path, include_defaults=not local)
        tasks = {name: _load(manager, name) for name in dict.fromkeys(harness.tasks)}
        identities = {name: _task_identity(subtasks, harness.shots) for name, subtasks in tasks.items()}
        stage, files = Stage(output), {}
        for system in in_loading_order(systems):
            for name in tasks:
                own = system.model_dump(include={"options", "mask_floor", "chat"})
                shared = asdict(harness) | {"tasks": identities[name], "include_path": None}
                stem = file_name(system.method, [identity(system), own, shared])
                files[name, system.name] = file = Path("predictions") / Path(name).stem / f"{stem}.jsonl"
                if not (output / file).exists():
                    model = CounterpointLM(
                        stage.load(system),
                        system.method,
                        context_between=delimiters,
                        mask_floor=system.mask_floor,
                        **system.options,
                    )
                    samples = _samples(model, harness, system, manager, name)
                    write_text(output / file, b"".join(map(json_line, samples)).decode())
                    del model
        stage.clear()

        cells = []
        for name, subtasks in tasks.items():
            saved = {system.name: list(Journal(output / files[name, system.name])) for system in systems}
            dataset = Dataset(Path(name).stem, "lm-eval", [_row(sample) for sample in saved[baseline.name]])
            for system in systems:
                cell = Cell(dataset, system, saved[system.name], files[name, system.name].as_posix())
                _add_metrics(cell, subtasks)
                cells.append(cell)
        link_baselines(cells, baseline)
        check_comparison(list(dict.fromkeys(cell.dataset for cell in cells)), evaluation.comparison)
        settings = evaluation.model_dump(mode="json", include={"systems", "comparison"}) | {
            "harness": asdict(harness)
        }
        return folder.publish(cells, baseline, evaluation.comparison, settings)


def _load(manager: TaskManager, name: str) -> dict[str, Any]:
    if name not in manager.all_tasks and not Path(name).is_file():
        raise InputError(
            f"lm-eval has no task {name!r}. `lm-eval ls tasks` lists them, and --include-path adds yours."
        )
    try:
        return dict(manager.load([name])["tasks"])
    except Exception as error:
        raise InputError(
            f"lm-eval cannot load the task {name}: {type(error).__name__}: {first_line(error)}"
        ) from error


def _task_identity(subtasks: dict[str, Any], shots: int | None) -> str:
    def described(task: Any) -> object:
        config = {key: value for key, value in task.dump_config().items() if key != "metadata"}
        rows = hashlib.sha256()
        for row in chain(task.eval_docs, task.fewshot_docs() if shots or config.get("num_fewshot") else ()):
            rows.update(json_line(row))
        return json.dumps(config, default=lambda value: getattr(value, "__qualname__", "")), rows.hexdigest()

    return digest({name: described(task) for name, task in sorted(subtasks.items())})


def _samples(
    model: CounterpointLM, harness: Harness, system: System, manager: TaskManager, name: str
) -> list[Sample]:
    """One for each document, with the metrics of all of the task's filters."""
    outcome = lm_eval.simple_evaluate(
        model=model,
        tasks=[name],
        task_manager=manager,
        num_fewshot=harness.shots,
        limit=harness.limit,
        apply_chat_template=harness.chat if system.chat is None else system.chat,
        bootstrap_iters=0,
    )
    merged: dict[str, Sample] = {}
    for subtask, samples in sorted(outcome["samples"].items()):
        for sample in samples:
            responses, key = sample["filtered_resps"], f"{subtask}/{sample['doc_id']}"
            entry = {
                "id": key,
                "subtask": subtask,
                "doc": sample["doc"],
                "target": sample["target"],
                "metrics": {},
            }
            entry["prompt"] = sample["arguments"][0][0]
            if isinstance(responses[0], str):
                entry["text"] = responses[0]
            elif len(responses) > 1 and isinstance(responses[0], list | tuple):
                entry["choices"] = [arguments[1] for arguments in sample["arguments"]]
                entry["scores"] = [response[0] for response in responses]
            suffix = "" if sample["filter"] == "none" else f",{sample['filter']}"
            values = {name + suffix: sample[name] for name in sample["metrics"]}
            plain = {
                name: value.item() if isinstance(value, np.generic) else value
                for name, value in values.items()
            }
            merged.setdefault(key, entry)["metrics"] |= plain
    return list(merged.values())


def _row(sample: Sample) -> Row:
    choices, target = tuple(sample.get("choices", ())), sample["target"]
    gold = choices[target] if isinstance(target, int) and 0 <= target < len(choices) else str(target)
    cells = sample["doc"] | {"subtask": sample["subtask"]}
    return Row(
        sample["id"], sample["id"], question=sample["prompt"], choices=choices, answers=(gold,), cells=cells
    )


def _add_metrics(cell: Cell, subtasks: dict[str, Any]) -> None:
    columns: dict[str, dict[int, Any]] = defaultdict(dict)
    for index, _, sample in cell.answers():
        for name, value in sample["metrics"].items():
            columns[name][index] = value
    for name, values in columns.items():
        bare = name.partition(",")[0]
        task = next(task for task in subtasks.values() if bare in task.aggregation())
        if bare == "bits_per_byte":
            rates = {
                index: -logprob / math.log(2) / size for index, (logprob, size) in values.items() if size
            }
            cell.columns[BITS_PER_BYTE] = Mean(rates, {index: size for index, (_, size) in values.items()})
        elif getattr(task.aggregation()[bare], "__name__", "") == "mean":
            fraction = bare.startswith(("acc", "exact_match", "em", "f1"))
            cell.add(Metric(name, name, 1 if task.higher_is_better().get(bare) else -1, fraction), values)
        else:
            warn(
                f"{name} of {cell.dataset.name} is not a mean over rows, so the paired report leaves it out."
            )
