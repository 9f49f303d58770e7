"""`benchmarks/gpu.py`, on the CPU and with its shapes made narrow."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest

from counterpoint.runners.transformers import attention_flash, attention_in_place, fused

pytestmark = pytest.mark.slow
NARROW = {"device": "cpu", "dtype": "float32", "layers": 6, "prompt_tokens": 30, "tokens": 2, "batch": 2}


@pytest.fixture
def command():
    """The paged runner runs too, on its stand-ins."""
    script = runpy.run_path(Path(__file__).parents[2] / "benchmarks/gpu.py")
    for name, shape in script["SHAPES"].items():
        small = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "moe_intermediate_size": 16}
        kv_heads = 4 if shape.family == "deepseek_v2" else 2  # latent attention has keys for every head
        sizes = (300, 256, 64, 4, kv_heads, 64)
        script["SHAPES"][name] = replace(shape, sizes=sizes, more=shape.more | small)
    return script["main"]


def test_it_checks_and_times_every_shape(command, capsys):
    command(**NARROW)
    printed = capsys.readouterr().out
    assert (printed.count(": ok"), printed.count("times as fast")) == (14, 23)
    assert printed.count("paged: skipped") == printed.count("latent attention") == 2


@pytest.mark.parametrize(
    ("owner", "name", "runner"),
    [(attention_flash, "flash_kernel", "paged"), (fused.FusedDecoder, "__call__", "packed")],
    ids=["refused", "replaced by a slower path"],
)
def test_it_fails_a_runner_that_fails_its_test_at_load(command, monkeypatch, capsys, owner, name, runner):
    def broken(*arguments):
        raise RuntimeError("No kernel image is available.")

    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(SystemExit, match="Failed: llama-8b"):
        command(["llama-8b"], **NARROW | {"layers": 1})
    printed = capsys.readouterr().out
    assert f"{runner}: FAILED" in printed
    assert "adacad on stock" in printed


def test_it_fails_a_fault_that_the_test_at_load_misses(command, monkeypatch):
    right = attention_in_place._visible_runs

    def only_the_last_run(*arguments):
        return right(*arguments)[-1:] if arguments[2].length == 1 else right(*arguments)

    monkeypatch.setattr(attention_in_place, "_visible_runs", only_the_last_run)
    with pytest.raises(SystemExit, match="Failed: llama-8b"):
        command(["llama-8b"], **NARROW | {"prompt_tokens": 60})
