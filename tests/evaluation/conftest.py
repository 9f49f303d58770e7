import pytest
from files import questions, write_lines


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def data(tmp_path):
    return write_lines(tmp_path / "data.jsonl", questions(4))


@pytest.fixture
def evaluate(cli, kit, data, out, monkeypatch):
    """Runs `eval` on `data` into `out`. It draws no plots, which take most of a small run's time."""
    monkeypatch.setattr("counterpoint.evaluation.report.draw_all", lambda runs, results: [])

    def run(*flags, methods=("plain", "cad"), status=0):
        named = [part for method in methods for part in ("--method", method)]
        result = cli("eval", data, "--model", kit.folder, "--output", out, *named, *flags)
        assert result.status == status, result.err
        return result

    return run
