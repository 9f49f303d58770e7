"""Finding a GGUF model's files, which needs no llama.cpp."""

import re
import sys

import huggingface_hub
import pytest

from counterpoint import LLM, InputError, extract
from counterpoint.batch.identity import weights_identity
from counterpoint.models.gguf import gguf_files, is_gguf

SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
OTHERS = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.q4_k.gguf", "m-IQ4_XS.gguf", "m-BF16.gguf", "m-F16.gguf"]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF and more")
    return tmp_path / "m.gguf"


@pytest.fixture
def repository(mock_hub, file):
    names = [*SPLIT, *OTHERS, "mmproj-F16.gguf", "a-Q6_K.gguf", "b-Q6_K.gguf", "README.md"]
    mock_hub["owner/m-GGUF"] = dict.fromkeys(names, file)
    return mock_hub


def downloaded(name):
    return [re.sub(".*owner/m-GGUF/", "", str(path)) for path in gguf_files(name, None)]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":Q4_K_M", ["m-Q4_K_M.gguf"]),
        (":UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        (":Q4_K", ["m.q4_k.gguf"]),
        (":iq4_xs", ["m-IQ4_XS.gguf"]),
        (":F16", ["m-F16.gguf"]),
        (":Q8_0", SPLIT),
        (":b-Q6_K", ["b-Q6_K.gguf"]),
    ],
)
def test_a_hub_name_downloads_only_its_quantisation(repository, tmp_path, tag, expected):
    assert downloaded(f"owner/m-GGUF{tag}") == expected
    assert len(list((tmp_path / "hub").rglob("*.gguf"))) == len(expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/m-GGUF:Q2_K", "has no Q2_K model. It has: BF16, F16, IQ4_XS, Q4_K_M, Q6_K, Q8_0"),
        ("owner/m-GGUF:Q6_K", "several Q6_K models.*a-Q6_K, b-Q6_K"),
        ("owner/other-GGUF:Q8_0", "Cannot download the model owner/other-GGUF:Q8_0"),
        ("missing.gguf", "There is no file 'missing.gguf'"),
    ],
)
def test_a_name_that_fits_no_one_model_is_refused(repository, name, message):
    with pytest.raises(InputError, match=message):
        gguf_files(name, None)


def test_a_model_that_was_downloaded_is_found_offline(tmp_path, monkeypatch):
    """With the hub's real client, on a cache in its layout."""
    cache, commit = tmp_path / "models--owner--m-GGUF", "0" * 40
    (cache / "refs").mkdir(parents=True)
    (cache / "refs/main").write_text(commit)
    (cache / f"snapshots/{commit}").mkdir(parents=True)
    (cache / f"snapshots/{commit}/m-Q8_0.gguf").write_bytes(b"GGUF")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert gguf_files("owner/m-GGUF:Q8_0", None) == [cache / f"snapshots/{commit}/m-Q8_0.gguf"]
    with pytest.raises(InputError, match="Cannot download"):
        gguf_files("owner/m-GGUF:Q4_K_M", None)


@pytest.mark.parametrize("content", [b"", b"<!DOCTYPE html>", b"version https://git-lfs"])
def test_a_failed_download_is_named(file, content):
    file.write_bytes(content)
    with pytest.raises(InputError, match="is not a GGUF file"):
        gguf_files(str(file), None)


def test_a_missing_part_is_named(file):
    part = file.rename(file.with_name("m-00001-of-00002.gguf"))
    with pytest.raises(InputError, match=r"m-00002-of-00002\.gguf is not beside it"):
        gguf_files(str(part), None)


def test_other_models_are_not_taken_for_gguf(tmp_path):
    (tmp_path / "folder.gguf").mkdir()
    assert not any(map(is_gguf, ["owner/model", "gpt2", tmp_path / "folder.gguf", __file__, object()]))


def test_a_model_s_identity_is_the_content_of_all_its_parts(tmp_path):
    parts = [tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    for part in parts:
        part.write_bytes(b"GGUF one")
    before = weights_identity(str(parts[0]))
    parts[1].write_bytes(b"GGUF other")
    assert weights_identity(str(parts[0])) != before


def test_where_gguf_cannot_go_it_is_refused_by_name(kit, file, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="is a GGUF model, which can only be run"):
        extract(kit.folder, file, tmp_path / "adapter")
    with pytest.raises(InputError, match=f"Give one GGUF file, such as {file}"):
        LLM(tmp_path)
    with pytest.raises(InputError, match="are for a GGUF model"):
        LLM(kit.folder, gpu_layers=2)
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    monkeypatch.delitem(sys.modules, "counterpoint.runners.llamacpp.model", raising=False)
    with pytest.raises(InputError, match="needs the gguf extra"):
        LLM(file)
