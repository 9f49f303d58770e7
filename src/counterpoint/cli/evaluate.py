"""`counterpoint eval` and `counterpoint harness`."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from counterpoint.cli import flags
from counterpoint.cli.tables import show_table
from counterpoint.documents.files import read_text
from counterpoint.errors import InputError, needing_extra

task_flag, scorer_flag = flags.panel("Task"), flags.panel("Measures")

Output = Annotated[Path, typer.Option(help="The folder to write, or to resume.")]
Config = Annotated[
    Path | None, typer.Option("--config", "--systems", help="A YAML file of systems and settings. Flags win.")
]
Format = Annotated[
    Literal["text", "csv", "markdown", "latex", "json"], typer.Option("--format", help="What to print.")
]
Limit = Annotated[
    str | None,
    typer.Option(
        metavar="N|all", help="Use this many rows of each data set. all lifts a YAML file's limits."
    ),
]


@dataclass
class Systems(flags.Group):
    """The flags that say what is compared."""

    model: Annotated[str | None, typer.Option(help="A hub id, a folder or a GGUF file.")] = None
    systems: Annotated[
        list[str] | None, typer.Option("--method", help="A method to compare. Repeatable.")
    ] = None
    method_files: flags.MethodFiles = None
    baseline: Annotated[
        str | None, typer.Option(help="The system to compare with. By default the first plain.")
    ] = None
    decide_by: Annotated[
        str | None,
        typer.Option(help="The figure that the verdict goes by, such as f1. By default the first."),
    ] = None
    also_against: Annotated[
        list[str] | None, typer.Option(help="Also give the differences from this system. Repeatable.")
    ] = None
    group_by: Annotated[list[str] | None, typer.Option(help="Also report by this column. Repeatable.")] = None
    mask_floor: Annotated[
        float | None,
        task_flag("When scoring, keep the method's mask, and give a masked token this log-probability."),
    ] = None

    def given(self) -> dict[str, Any]:
        """The flags that were set, with paths as text."""
        given = super().given()
        if self.method_files:
            given["method_files"] = list(map(str, self.method_files))
        return given


@dataclass
class TaskFlags(flags.Group):
    """The flags that say how a data set's rows are chosen and asked."""

    task: Annotated[
        Literal["qa", "summary", "choice", "likelihood", "open", "long"] | None,
        task_flag("By default it is known from the columns."),
    ] = None
    skip: Annotated[int | None, task_flag("Pass over this many rows first.")] = None
    shuffle: Annotated[
        bool | None, task_flag("Mix the rows before --skip and --limit, as a sorted file needs.", "--shuffle")
    ] = None
    text_chars: Annotated[int | None, task_flag("Likelihood: score this many characters of each text.")] = (
        None
    )
    no_context: Annotated[bool | None, task_flag("Ask without the rows' contexts.", "--no-context")] = None
    examples: Annotated[
        str | None, task_flag("Multiple choice: a file of solved questions to show first.")
    ] = None
    examples_encoding: Annotated[str | None, task_flag("That file's encoding. Default utf-8.")] = None
    shots: Annotated[int | None, task_flag("How many of those to show. Default 5.")] = None
    by_letter: Annotated[
        bool | None, task_flag("List the choices, and score their letters.", "--by-letter")
    ] = None
    answer_is: flags.AnswerIs = None
    conflicting: Annotated[str | None, task_flag("For sensitivity: the data set with swapped contexts.")] = (
        None
    )
    agreeing: Annotated[str | None, task_flag("And the one whose contexts agree with the model.")] = None


@dataclass
class Measures(flags.Group):
    """The flags that say how answers are scored."""

    measures: Annotated[
        list[str] | None,
        scorer_flag(
            "In place of the task's own: match, substring, rouge, bertscore, entailment, diversity, "
            "coherence, mauve, language, judge, facts or entities. Repeatable.",
            "--measure",
        ),
    ] = None
    metrics: Annotated[
        list[str] | None, scorer_flag("Your own, as FILE.py:FUNCTION. Repeatable.", "--metric")
    ] = None
    bertscore_model: Annotated[str | None, scorer_flag("The encoder for BERTScore.")] = None
    bertscore_layer: Annotated[
        int | None, scorer_flag("Its layer. By default bert-score's, else the last.")
    ] = None
    entailment_model: Annotated[str | None, scorer_flag("The NLI model for entailment.")] = None
    embedding_model: Annotated[str | None, scorer_flag("The sentence encoder for coherence.")] = None
    mauve_model: Annotated[str | None, scorer_flag("The model whose features MAUVE compares.")] = None
    judge_url: Annotated[
        str | None, scorer_flag("An OpenAI-compatible base URL. Its key is read from COUNTERPOINT_JUDGE_KEY.")
    ] = None
    judge_model: Annotated[str | None, scorer_flag("The model to ask there.")] = None
    judge_schema: Annotated[
        bool | None,
        scorer_flag("Bind its replies to a JSON schema, as a small judge needs.", "--judge-schema"),
    ] = None
    judge_workers: Annotated[int | None, scorer_flag("How many questions it gets at once. Default 4.")] = None
    rubric: Annotated[str | None, scorer_flag("What the judge should prefer.")] = None
    rubric_file: Annotated[Path | None, scorer_flag("The same, from a text file.")] = None

    def given(self) -> dict[str, Any]:
        """The flags that were set, with the rubric read from its file."""
        given = super().given()
        if path := given.pop("rubric_file", None):
            if self.rubric:
                raise InputError("Give --rubric or --rubric-file, not both.")
            given["rubric"] = read_text(path, "utf-8")
        return given


@flags.with_groups
def evaluate(
    output: Output,
    data: Annotated[
        list[str] | None, typer.Argument(help="Files, or Hugging Face data sets by name.")
    ] = None,
    config: Config = None,
    limit: Limit = None,
    retry_errors: Annotated[bool, typer.Option("--retry-errors", help="Run the failed rows again.")] = False,
    together: Annotated[
        bool | None,
        typer.Option(
            "--together", help="Let a model's systems share their work. Quicker, but none is timed."
        ),
    ] = None,
    style: Format = "text",
    *,
    systems: Systems,
    task: TaskFlags,
    measures: Measures,
    files: flags.Files,
    wording: flags.Wording,
    decoding: flags.Decoding,
    checking: flags.Checking,
    checkers: flags.Checkers,
    loading: flags.BatchLoading,
    ray: flags.Ray,
) -> None:
    """Compare methods or models on your data, with error bars and a report."""
    given = {"data": data, "limit": limit, "together": together}
    for group in (systems, task, measures, files, wording, decoding, checking, checkers, loading):
        given |= group.given()
    # Scorers are imported as they are needed, so the whole run is covered.
    with needing_extra("eval", "eval"):
        from counterpoint.evaluation.config import read_evaluation

        evaluation = read_evaluation(given, config)

        from counterpoint.evaluation.evaluate import evaluate as run

        results = run(evaluation, output.expanduser(), retry_errors=retry_errors, cluster=ray.cluster())
        _show(results, output, style)


@flags.with_groups
def harness(
    tasks: Annotated[
        list[str], typer.Argument(help="lm-evaluation-harness's tasks or groups, or their YAML files.")
    ],
    output: Output,
    config: Config = None,
    limit: Annotated[
        str | None, typer.Option(metavar="N|all", help="Use this many rows of each subtask.")
    ] = None,
    style: Format = "text",
    include_path: Annotated[str | None, task_flag("A folder with your own tasks.")] = None,
    shots: Annotated[
        int | None, task_flag("How many examples to show. By default the task's.", min=0)
    ] = None,
    chat: Annotated[bool | None, task_flag("Use the chat template.", "--chat")] = None,
    context_between: flags.ContextBetween = None,
    *,
    systems: Systems,
    loading: flags.BatchLoading,
) -> None:
    """Compare methods or models on lm-evaluation-harness's tasks, in the same report."""
    with needing_extra("eval", "harness"):
        from counterpoint.evaluation.config import read_evaluation, read_shared_data_settings
        from counterpoint.evaluation.harness import plan_harness, run_harness

    evaluation = read_evaluation(systems.given() | loading.given(), config)
    given = {"limit": limit, "shots": shots, "chat": chat, "context_between": context_between or None}
    plan = plan_harness(tasks, include_path, read_shared_data_settings(given, config), evaluation.systems)
    _show(run_harness(plan, evaluation, output.expanduser()), output, style)


def _show(results: dict[str, Any], output: Path, style: str) -> None:
    from counterpoint.evaluation import exports, findings, tables, verdicts

    opening = [f"{verdict}\n" for verdict in verdicts.verdicts(results)]
    for notice in (*opening, *findings.notices(results)):
        print(notice, file=sys.stdout if style == "text" else sys.stderr)
    if style == "text":
        for table in (*tables.all_details(results), tables.overview(results, with_intervals=False)):
            show_table(table.title, table.header, table.rows, table.labels)
        print("\n".join(findings.findings(results)))
    elif style == "json":
        print(json.dumps(results, ensure_ascii=False, indent=2))
    elif style == "csv":
        print(exports.as_csv(results).removeprefix("\ufeff"), end="")
    else:
        render = exports.as_markdown if style == "markdown" else exports.as_latex
        print(render(tables.overview(results, with_intervals=True)), end="")
    print(f"The report is {output / 'report.html'}", file=sys.stderr)
    if any(entry["failed"] and not entry["earlier"] for entry in results["results"]):
        raise typer.Exit(1)
