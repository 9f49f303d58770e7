"""Progress on stderr: a bar in a terminal, and a line now and then in a log."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
LOG_SECONDS = 30


def with_progress(items: Iterable[T], label: str, total: int, done: int = 0) -> Iterator[T]:
    """Pass `items` on, and count them from `done` up to `total` under `label`."""
    pause = 0.1 if sys.stderr.isatty() else LOG_SECONDS
    yield from tqdm(items, label, total, initial=done, unit="row", mininterval=pause, maxinterval=LOG_SECONDS)
