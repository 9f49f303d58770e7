"""`counterpoint tune`."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from counterpoint.cli import flags
from counterpoint.cli.tables import show_table
from counterpoint.errors import needing_extra

if TYPE_CHECKING:
    from counterpoint.evaluation.tuning.tune import Tuning


@flags.with_groups
def tune(
    file: Annotated[str, typer.Argument(help="Questions with their answers, in any format that eval reads.")],
    model: flags.Model,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--method",
            help="A method whose unset options are searched. Repeatable. By default the context methods.",
        ),
    ] = None,
    method_files: flags.MethodFiles = None,
    minutes: Annotated[float, typer.Option(help="The time budget, once the models are loaded.")] = 10,
    metric: Annotated[
        Literal["f1", "match", "exact", "accuracy", "accuracy_norm"] | None,
        typer.Option(help="What to maximise. By default f1, or accuracy for multiple choice."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use this many random rows at most.")] = None,
    task: Annotated[
        Literal["qa", "choice"] | None, typer.Option(help="By default it is known from the columns.")
    ] = None,
    answer_is: flags.AnswerIs = None,
    no_context: Annotated[bool, typer.Option("--no-context", help="Ask without the rows' contexts.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
    *,
    files: flags.Files,
    wording: flags.Wording,
    decoding: flags.Decoding,
    loading: flags.Loading,
) -> None:
    """Find the best method and settings for your data, if any clearly beats plain decoding."""
    with needing_extra("eval", "tune"):
        from counterpoint.evaluation.tuning.tune import tune as run
    from counterpoint.methods import load_methods

    for path in method_files or []:
        load_methods(path)
    settings = files.given() | wording.given() | decoding.given() | loading.given()
    settings |= {"limit": limit, "task": task, "answer_is": answer_is, "no_context": no_context}
    result = run(file, model, methods=methods or (), metric=metric, minutes=minutes, **settings)
    if result.out_of_time:
        print("The time ran out before the rows did. More --minutes gives a surer result.", file=sys.stderr)
    if as_json:
        print(json.dumps(result.to_dict(), ensure_ascii=False))
    else:
        _show(result)


def _show(result: "Tuning") -> None:
    rows = [
        [standing.spec, str(standing.questions), f"{100 * standing.score:.1f}", f"{100 * standing.gain:+.1f}"]
        for standing in result.standings
    ]
    show_table(
        "The search, which flatters its winner", ["method", "questions", result.metric, "gain"], rows, 1
    )
    gain = result.gain
    print(
        f"On {gain.rows} questions, {result.winner} had {result.metric} "
        f"{result.winner_score:.1%} and plain {result.plain_score:.1%}: {100 * gain.value:+.1f} points, "
        f"or {100 * (gain.low or 0):+.1f} to {100 * (gain.high or 0):+.1f} once luck is allowed for."
    )
    print("Use this method:" if gain.sign > 0 else "Nothing clearly beats plain. Use this method:")
    print(result.method)
