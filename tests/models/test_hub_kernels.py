"""No load fetches a kernel from the hub unless the user allows it. The fetching itself is replaced here."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config, modeling_utils
from transformers.integrations import hub_kernels

from counterpoint import LLM, InputError
from counterpoint.models.hub import loading
from counterpoint.models.hub_kernels import check_needs_no_kernel

pytest.importorskip("kernels", reason="Without that package, transformers fetches no kernel.")


def load_as_a_library_does(folder):
    """The scorers' libraries and the verifiers call transformers with its defaults."""
    with loading(str(folder)):
        AutoModelForCausalLM.from_pretrained(folder)


def test_no_layer_is_swapped_for_a_kernel_by_default(kit, monkeypatch):
    swapped = []
    monkeypatch.setattr(modeling_utils, "kernelize", lambda model, **_: swapped.append(model))
    LLM(kit.folder, device="cpu")
    load_as_a_library_does(kit.folder)
    assert not swapped
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    LLM(kit.folder, device="cpu")
    assert len(swapped) == 1


def test_a_config_that_names_a_kernel_does_not_fetch_it(kit, tmp_path, monkeypatch):
    fetched = []

    def fetch(name, **_):
        fetched.append(name)
        raise FileNotFoundError(name)

    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch)
    config = Path(shutil.copytree(kit.folder, tmp_path / "model")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "some/kernel"}))
    LLM(config.parent, device="cpu")
    with pytest.raises(InputError, match=r"some/kernel, which is code from the hub.*USE_HUB_KERNELS=YES"):
        load_as_a_library_does(config.parent)
    assert not fetched

    with pytest.raises(FileNotFoundError):
        hub_kernels.get_kernel("the-users/own")
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    with pytest.raises(InputError, match="Cannot load"):
        load_as_a_library_does(config.parent)
    assert fetched == ["the-users/own", "some/kernel"]


def test_weights_that_stay_in_fp8_are_refused_with_the_remedy(kit):
    config = AutoConfig.from_pretrained(kit.folder)
    config.quantization_config = FineGrainedFP8Config(dequantize=True)
    check_needs_no_kernel("model", config)
    config.quantization_config = FineGrainedFP8Config()
    with pytest.raises(InputError, match="USE_HUB_KERNELS=YES"):
        check_needs_no_kernel("model", config)


def test_a_users_own_module_called_kernels_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "kernels.py").write_text("def get_kernel(name='rbf'):\n    return name\n")
    monkeypatch.delitem(sys.modules, "kernels")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    import kernels

    with loading("model"):
        pass
    assert kernels.get_kernel() == "rbf"


def test_a_kernels_package_that_cannot_be_imported_stops_no_load(kit, monkeypatch):
    def broken(name):
        raise ImportError(f"{name} needs another huggingface_hub.")

    monkeypatch.setattr("counterpoint.models.hub_kernels.import_module", broken)
    assert LLM(kit.folder, device="cpu").generate("Hi", max_tokens=1).token_ids
