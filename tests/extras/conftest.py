import pytest
from files import questions, write_lines
from serving import running

from counterpoint import LLM


@pytest.fixture(scope="session")
def server(kit, chat_folder, tmp_path_factory):
    named = ["--adapter", f"recall={kit.adapter_folder}", "--amateur", f"small={kit.amateur_folder}"]
    flags = [*named, "--context-between", "<docs>...</docs>", "--served-model-name", "gpt-3.5-turbo"]
    with running(tmp_path_factory.mktemp("server") / "log", chat_folder, *flags) as started:
        yield started


@pytest.fixture(scope="session")
def library(chat_folder):
    """The server's model, in this process."""
    return LLM(chat_folder, device="cpu")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def data(tmp_path):
    return write_lines(tmp_path / "data.jsonl", questions(4))


@pytest.fixture
def evaluate(cli, kit, data, out):
    def run(*flags, methods=("plain", "cad"), status=0):
        named = [part for method in methods for part in ("--method", method)]
        result = cli("eval", data, "--model", kit.folder, "--output", out, *named, *flags)
        assert result.status == status, result.err
        return result

    return run
