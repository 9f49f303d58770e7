"""Progress on stderr: a bar in a terminal, and a line now and then in a log."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
LOG_SECONDS = 30
TERMINAL_SECONDS = 1


def with_progress(
    items: Iterable[T], label: str, total: int, done: int = 0, activity: Callable[[], str] | None = None
) -> Iterator[T]:
    """Pass `items` on, and count them from `done` up to `total` under `label`.

    The rows of a batch finish together, so the bar can stand still for minutes. `activity` says what is
    being done meanwhile, and is called from another thread.
    """
    pause = TERMINAL_SECONDS if sys.stderr.isatty() else LOG_SECONDS
    bar = tqdm(items, label, total, initial=done, unit="row", mininterval=pause, maxinterval=LOG_SECONDS)
    ended = threading.Event()

    def show(activity: Callable[[], str]) -> None:
        while not ended.wait(pause):
            bar.set_postfix_str(activity())

    if activity:
        threading.Thread(target=show, args=[activity], daemon=True).start()
    try:
        yield from bar
    finally:
        ended.set()
