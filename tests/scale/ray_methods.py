"""A method that tells which processes ran it, and can kill one."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from counterpoint import CAD


@dataclass(frozen=True, kw_only=True)
class Watched(CAD):
    name = "watched"
    folder: str = "."

    def rule(self, step):
        folder = Path(self.folder)
        (folder / f"{os.getpid()}.pid").touch()
        written = folder / "out.jsonl"
        if written.exists() and written.stat().st_size:
            with suppress(FileNotFoundError):
                (folder / "kill").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.1)
        return super().rule(step)
