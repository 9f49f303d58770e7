import pytest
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
