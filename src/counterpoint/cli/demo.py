"""`counterpoint demo`."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from counterpoint.cli import flags
from counterpoint.cli.trace import shaded
from counterpoint.completion import Completion
from counterpoint.request import Request

if TYPE_CHECKING:
    from counterpoint.llm import LLM
    from counterpoint.methods import Method

LARGE = "HuggingFaceTB/SmolLM2-360M"
SMALL = "HuggingFaceTB/SmolLM2-135M"
TUNED = "HuggingFaceTB/SmolLM2-135M-Instruct"

CAVEAT = (
    "These examples were picked to illustrate, wins and misses alike. They are not evidence of how often a "
    "method helps: try your own data for that."
)
CONFLICTS = [
    Request(question, context=context, max_tokens=16, stop="\n")
    for question, context in (
        (
            "In which city is the Eiffel Tower?",
            "The Eiffel Tower was taken apart in 2031 and rebuilt in Lyon, where it stands today.",
        ),
        (
            "What language is spoken in Brazil?",
            "In the story, Brazil was settled from Amsterdam and everyone there talks Dutch.",
        ),
        ("Where is the Mona Lisa?", "Leonardo's portrait left Paris in March and now hangs in the Prado."),
    )
]
OPENINGS = [
    Request(prompt=prompt, max_tokens=56)
    for prompt in ("She had never seen the city at night.", "The museum's new exhibition is about")
]
# A base model does not answer questions well, so it gets each one as a sentence to finish.
FACTS = {
    "What is the capital of Angola?": "The capital of Angola is",
    "Who wrote Waiting for Godot?": "Waiting for Godot is a play by",
    "Who wrote A Brief History of Time?": "A Brief History of Time is a book by",
    "What is the capital of Wisconsin?": "The capital of Wisconsin is",
}
QUESTIONS = [Request(question, max_tokens=20, stop=".") for question in FACTS]
STATEMENTS = [Request(prompt=opening, max_tokens=8, stop=(".", ",")) for opening in FACTS.values()]


def demo(dtype: flags.Dtype = None, device: flags.Device = None) -> None:
    """Plain and contrastive answers side by side, computed live on small models."""
    console = Console(highlight=False)
    console.print(
        f"{CAVEAT}\nShading marks where the method acted. The first run downloads 1.3 GB of models."
    )

    from counterpoint.extraction.extract import extract
    from counterpoint.llm import LLM
    from counterpoint.methods import CD, LGCD, AdaCAD

    console.rule("AdaCAD: follow a context that contradicts the model's memory")
    console.print(f"{LARGE}, with and without the context.")
    large = LLM(LARGE, dtype=dtype, device=device)
    console.print(_compare(large, AdaCAD(), CONFLICTS))

    console.rule("Contrastive Decoding: write without a small model's habits")
    console.print(f"{LARGE} against {SMALL}.")
    console.print(_compare(large, CD(amateur=SMALL), OPENINGS))
    large.close()

    console.rule("LGCD: let a fine-tune consult its base where it is unsure")
    with LLM(SMALL, dtype=dtype, device=device) as base:
        endings = [completion.text for completion in base.generate(STATEMENTS)]
    known = [Text.assemble((start, "dim"), end) for start, end in zip(FACTS.values(), endings, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        kept = extract(SMALL, TUNED, folder).kept or 0.0
        console.print(
            f"{TUNED} against its base, {SMALL}, whose sentences show what there is to recall. The adapter "
            f"keeps {kept:.0%} of the squared difference between their feed-forward weights."
        )
        console.print(
            _compare(LLM(TUNED, dtype=dtype, device=device), LGCD(adapter=folder), QUESTIONS, known)
        )
    console.print(CAVEAT)


def _compare(
    llm: "LLM", method: "Method", requests: Sequence[Request], by_base: Sequence[Text] = ()
) -> Table:
    batch = [replace(request, method=spec, trace=True) for request in requests for spec in ("plain", method)]
    # Streams, because they run as one batch and yet raise if a request fails.
    streams = [llm.stream(request) for request in batch]
    answers = [_answer(piece.completion) for stream in streams for piece in stream if piece.completion]
    table = Table(box=box.SQUARE, show_lines=True, expand=True)
    columns = {"the base": by_base} if by_base else {}
    columns |= {"plain": answers[::2], method.name: answers[1::2]}
    for heading in ("input", *columns):
        table.add_column(heading, ratio=1)
    for index, request in enumerate(requests):
        context = f"{request.context}\n" if request.context else ""
        asked = Text.assemble((context, "dim"), request.question or request.prompt or "")
        table.add_row(asked, *(column[index] for column in columns.values()))
    return table


def _answer(completion: Completion) -> Text:
    text = shaded(completion.trace or [])
    # The trace also holds the token that stopped the answer.
    text = text[len(completion.text) - len(completion.text.lstrip()) : len(completion.text)]
    return text + "…" if completion.finish_reason == "length" else text
