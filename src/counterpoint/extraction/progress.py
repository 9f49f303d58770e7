"""Shows how far an extraction has come."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


def counted(items: Sequence[T], verb: str, noun: str) -> Iterator[T]:
    """Yield the items, and show progress on stderr, such as "Extracted 9 of 90 matrices"."""
    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        yield from track(items, verb, console=console)
        return
    # A log shows no moving bar, so it gets a line for each tenth.
    for done, item in enumerate(items, 1):
        yield item
        if done * 10 // len(items) > (done - 1) * 10 // len(items):
            console.print(f"{verb} {done} of {len(items)} {noun}")
