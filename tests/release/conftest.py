import shutil
from pathlib import Path

import pytest

RELEASED = Path(__file__).parent / "927721e"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of what the release wrote, as the working directory."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "stored"))
    return Path()
