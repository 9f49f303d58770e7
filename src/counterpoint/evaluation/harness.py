"""`harness`: runs lm-evaluation-harness's tasks under each system, into the paired report."""

import hashlib
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
import yaml
from lm_eval.tasks import TaskManager

from counterpoint.batch.identity import digest
from counterpoint.datasets.output import Journal, json_line, write_text
from counterpoint.datasets.rows import Row
from counterpoint.errors import CounterpointError, InputError, first_line
from counterpoint.evaluation.config import DataSettings, Evaluation, System
from counterpoint.evaluation.folder import opened
from counterpoint.evaluation.harness_metrics import add_metrics
from counterpoint.evaluation.harness_model import CounterpointLM
from counterpoint.evaluation.results import Results, check_comparison
from counterpoint.evaluation.runs import Dataset, SystemRun
from counterpoint.evaluation.systems import Stage, file_name, identity, in_loading_order
from counterpoint.prompts.layouts import read_delimiters
from counterpoint.text_files import open_text

Sample = dict[str, Any]
"""One document of a task, with a system's response to it and its metrics."""


@dataclass(frozen=True)
class Harness:
    """The lm-eval tasks to run, and the settings of `counterpoint harness` that they all share."""

    tasks: Sequence[str]
    include_path: str | None = None
    limit: int | None = None
    shots: int | None = None
    chat: bool = False
    context_between: Sequence[str] = field(default_factory=list)


def plan_harness(
    tasks: Sequence[str], include_path: str | None, shared: DataSettings, systems: Sequence[System]
) -> Harness:
    """Return what to run. A task words its own prompts, so a setting that would change them is refused."""
    unused = shared.model_dump(
        exclude_defaults=True, exclude={"path", "limit", "shots", "chat", "context_between"}
    )
    for system in systems:
        unused |= system.model_dump(include={"template", "topic", "no_context"}, exclude_none=True)
    for name, value in unused.items():
        if value:
            raise InputError(f"harness cannot apply {name} to lm-eval's tasks. Take it out of the YAML file.")
    stems: dict[str, str] = {}
    for task in tasks:
        twin = stems.setdefault(Path(task).stem.casefold(), task)
        if twin != task:
            raise InputError(f"{twin} and {task} would both be named {Path(task).stem}. Rename one.")
    return Harness(tasks, include_path, shared.limit, shared.shots, bool(shared.chat), shared.context_between)


def run_harness(harness: Harness, evaluation: Evaluation, output: Path) -> Results:
    """Run each task under each system, write the report into `output`, and return its results.

    A task that a system has already finished in `output` is read from there.
    """
    if evaluation.comparison.together:
        raise InputError("harness runs one system at a time. Take together out of the YAML file.")
    delimiters = [read_delimiters(text) for text in harness.context_between]
    # lm-eval prints, and stdout is for results.
    with opened(output) as folder, redirect_stdout(sys.stderr):
        systems = folder.ready_systems(evaluation)
        manager, specs = _find_tasks(harness)
        tasks = {name: _load(manager, spec) for name, spec in specs.items()}
        files = {name: _prediction_files(name, loaded, harness, systems) for name, loaded in tasks.items()}

        stage = Stage(output)
        for system in in_loading_order(systems):
            for name in tasks:
                path = output / files[name][system.name]
                if path.exists():
                    continue
                model = CounterpointLM(
                    stage.load(system),
                    system.spec,
                    context_between=delimiters,
                    mask_floor=system.mask_floor,
                    **system.options,
                )
                samples = _run_task(model, harness, system, manager, specs[name])
                write_text(path, b"".join(map(json_line, samples)).decode())
                del model
        stage.clear()

        runs = []
        for name, loaded in tasks.items():
            saved = {system: list(Journal(output / file)) for system, file in files[name].items()}
            dataset = Dataset(Path(name).stem, "lm-eval", [_row(sample) for sample in saved[systems[0].name]])
            task_runs = [
                SystemRun(dataset, system, saved[system.name], files[name][system.name]) for system in systems
            ]
            task_runs = folder.compared(task_runs, evaluation.comparison)
            add_metrics(task_runs, loaded)
            runs += task_runs
        check_comparison(list(dict.fromkeys(run.dataset for run in runs)), evaluation.comparison)
        settings = evaluation.model_dump(mode="json", include={"systems", "comparison"})
        return folder.publish(runs, evaluation.comparison, settings | {"harness": asdict(harness)})


@contextmanager
def _task_errors(action: str, name: str) -> Iterator[None]:
    """A task holds templates and code, which can raise anything."""
    try:
        yield
    except CounterpointError:
        raise
    except Exception as error:
        raise InputError(
            f"lm-eval cannot {action} the task {name}: {type(error).__name__}: {first_line(error)}"
        ) from error


def _find_tasks(harness: Harness) -> tuple[TaskManager, dict[str, str]]:
    """A manager that knows the tasks, and for each of them what to ask the manager for."""
    folders = [harness.include_path] if harness.include_path else []
    specs = {name: name for name in harness.tasks}
    files = [name for name in harness.tasks if Path(name).is_file()]
    for name in files:
        with _task_errors("load", name), open_text(Path(name), flag=None) as file:
            group = yaml.load(file, yaml.BaseLoader).get("group")
        # lm-eval loads a task from its path, but a group only by its name.
        if isinstance(group, str):
            specs[name] = group
            folders.append(str(Path(name).parent))
    # Indexing lm-eval's own tasks takes seconds, and a task's file needs none of them.
    by_name = any(spec not in files for spec in specs.values())
    return TaskManager(include_path=folders, include_defaults=by_name), specs


def _load(manager: TaskManager, name: str) -> dict[str, Any]:
    """The subtasks and groups of a task, if they can all be run."""
    if name not in manager.all_tasks and not Path(name).is_file():
        raise InputError(
            f"lm-eval has no task {name!r}. `lm-eval ls tasks` lists them, and --include-path adds yours."
        )
    with _task_errors("load", name):
        loaded = dict(manager.load([name]))
    for subtask, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False):
            raise InputError(
                f"The task {subtask} is marked unsafe_code: it runs code that the model writes, which "
                "harness does not do. In a sandbox, pass CounterpointLM to lm_eval.simple_evaluate with "
                "confirm_run_unsafe_code=True."
            )
        if getattr(task, "MULTIMODAL", False):
            raise InputError(f"The task {subtask} has images or audio, which are not read. Leave it out.")
    return loaded


def _prediction_files(
    name: str, loaded: dict[str, Any], harness: Harness, systems: Sequence[System]
) -> dict[str, str]:
    """For each system's name, the file of its samples. That changes with all that decides them."""
    with _task_errors("load", name):
        shared = asdict(harness) | {"tasks": _task_identity(loaded["tasks"], harness.shots)}
    shared["include_path"] = None
    files = {}
    for system in systems:
        settings = system.model_dump(include={"options", "mask_floor", "chat"})
        stem = file_name(system.method, [identity(system), settings, shared])
        files[system.name] = f"predictions/{Path(name).stem}/{stem}.jsonl"
    return files


def _task_identity(subtasks: dict[str, Any], shots: int | None) -> str:
    def described(task: Any) -> object:
        config = {key: value for key, value in task.dump_config().items() if key != "metadata"}
        rows = hashlib.sha256()
        for row in chain(task.eval_docs, task.fewshot_docs() if shots or config.get("num_fewshot") else ()):
            rows.update(json_line(row))
        return json.dumps(config, default=lambda value: getattr(value, "__qualname__", "")), rows.hexdigest()

    return digest({name: described(task) for name, task in sorted(subtasks.items())})


def _run_task(
    model: CounterpointLM, harness: Harness, system: System, manager: TaskManager, name: str
) -> list[Sample]:
    """One sample for each document, with the metrics of all of the task's filters."""
    with _task_errors("run", name):
        outcome = lm_eval.simple_evaluate(
            model=model,
            tasks=[name],
            task_manager=manager,
            num_fewshot=harness.shots,
            limit=harness.limit,
            apply_chat_template=harness.chat if system.chat is None else system.chat,
            bootstrap_iters=0,
        )
    samples: dict[str, Sample] = {}
    for subtask, records in sorted(outcome["samples"].items()):
        for record in records:
            sample = _sample(subtask, record)
            metrics = samples.setdefault(sample["id"], sample)["metrics"]
            suffix = "" if record["filter"] == "none" else f",{record['filter']}"
            for metric in record["metrics"]:
                value = record[metric]
                metrics[metric + suffix] = value.item() if isinstance(value, np.generic) else value
    return list(samples.values())


def _sample(subtask: str, record: dict[str, Any]) -> Sample:
    """What is saved of lm-eval's record of one document, as yet without metrics."""
    sample = {
        "id": f"{subtask}/{record['doc_id']}",
        "subtask": subtask,
        "doc": record["doc"],
        "target": record["target"],
        "metrics": {},
        "prompt": record["arguments"][0][0],
    }
    responses = record["filtered_resps"]
    if isinstance(responses[0], str):
        sample["text"] = responses[0]
    elif len(responses) > 1 and isinstance(responses[0], list | tuple):
        sample["choices"] = [arguments[1] for arguments in record["arguments"]]
        sample["scores"] = [response[0] for response in responses]
    return sample


def _row(sample: Sample) -> Row:
    choices, target = tuple(sample.get("choices", ())), sample["target"]
    gold = choices[target] if isinstance(target, int) and 0 <= target < len(choices) else str(target)
    cells = sample["doc"] | {"subtask": sample["subtask"]}
    return Row(
        sample["id"], sample["id"], question=sample["prompt"], choices=choices, answers=(gold,), cells=cells
    )
