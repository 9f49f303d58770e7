import shutil
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import huggingface_hub
import paged_on_cpu  # noqa: F401
import pytest
import tiny
from hypothesis import HealthCheck, settings
from peft import PeftModel
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from counterpoint import LLM, extract
from counterpoint.cli.app import main
from counterpoint.methods import registry

logging.disable_progress_bar()
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@dataclass
class Kit:
    """A tiny model on disk, with all that the methods need beside it, and the same as transformers models."""

    folder: str
    base_folder: str
    amateur_folder: str
    adapter_folder: str
    model: object
    base: object
    amateur: object
    adapted_back: object
    """PEFT running the extracted folder."""
    tokenizer: object

    @classmethod
    def build(cls, root, family):
        # Untied, because a random model with tied embeddings only repeats itself.
        model = tiny.random_model(family, tie_word_embeddings=False)
        amateur = tiny.random_model("gpt2", seed=5)
        base = tiny.perturbed(model)
        folders = [
            tiny.save(root / name, module)
            for name, module in [("model", model), ("base", base), ("am", amateur)]
        ]
        extract(folders[1], folders[0], root / "adapter", rank=8, progress=False)
        peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folders[0]), root / "adapter")
        return cls(*folders, str(root / "adapter"), model, base, amateur, peft, tiny.byte_tokenizer())

    def spec(self, text):
        return text.format(adapter=self.adapter_folder, amateur=self.amateur_folder, base=self.base_folder)


@pytest.fixture(scope="session")
def kits(tmp_path_factory):
    return {family: Kit.build(tmp_path_factory.mktemp(family), family) for family in ("llama", "gpt2")}


@pytest.fixture(scope="session")
def kit(kits):
    return kits["llama"]


@pytest.fixture(scope="session")
def llm(kit):
    return LLM(kit.folder, device="cpu")


@pytest.fixture(scope="session")
def untuned(kit):
    """transformers' own forward pass and cache, with no drafts and no reuse."""
    return LLM(kit.folder, device="cpu", runner="stock", speculation=False)


@pytest.fixture(scope="session")
def chat_llm(kit):
    return LLM(kit.model, tiny.byte_tokenizer(tiny.CHAT_TEMPLATE))


@pytest.fixture(scope="session")
def chat_folder(kit, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("chat"), kit.model, tiny.byte_tokenizer(tiny.CHAT_TEMPLATE))


@pytest.fixture(scope="module")
def browser():
    """Closed after each module, because Playwright's event loop would keep later tests from `asyncio.run`."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on(
        "request", lambda sent: sent.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(sent)
    )
    yield page
    page.close()
    assert not faults


@pytest.fixture(scope="session")
def server(kit, chat_folder, tmp_path_factory):
    from serving import running

    named = ["--adapter", f"recall={kit.adapter_folder}", "--amateur", f"small={kit.amateur_folder}"]
    flags = [*named, "--context-between", "<docs>...</docs>", "--served-model-name", "gpt-3.5-turbo"]
    with running(tmp_path_factory.mktemp("server") / "log", chat_folder, *flags) as started:
        yield started


@pytest.fixture(scope="session")
def library(chat_folder):
    """The server's model, in this process."""
    return LLM(chat_folder, device="cpu")


@pytest.fixture
def say_is_known(monkeypatch):
    """Lets a spec name the method `say` in this process."""
    from server_methods import Say

    monkeypatch.setitem(registry._registered, "say", Say)


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """The hub's repositories, to be filled as {repository: {file name: local file}}."""
    repositories = {}

    def download(repository, name, revision):
        target = tmp_path / "hub" / repository / name
        target.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(repositories[repository][name], target)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, revision: list(repositories[name]))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return repositories


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COUNTERPOINT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process. A traceback would fail the test."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["counterpoint", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit.value.code, out=out, err=err)

    return run
