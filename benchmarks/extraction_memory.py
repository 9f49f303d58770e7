"""Measures the peak memory of `extract` on random checkpoints with the matrices of an 8B Llama.

python benchmarks/extraction_memory.py --layers 32

It needs 0.9 GB of temporary disk for each layer, and runs on Linux.
"""

import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import torch
import typer
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from counterpoint import extract

HIDDEN, INTERMEDIATE = 4096, 14336
MEGABYTE = 10**6


def write_pair(folder: Path, layers: int) -> None:
    """Write two random checkpoints, `base` and `adapted`, with a shard for each layer."""
    config = LlamaConfig(
        hidden_size=HIDDEN, intermediate_size=INTERMEDIATE, num_hidden_layers=layers, num_key_value_heads=8
    )
    with torch.device("meta"):
        shapes = {key: value.shape for key, value in LlamaForCausalLM(config).state_dict().items()}
    for name in ("base", "adapted"):
        config.save_pretrained(folder / name)
        index: dict[str, str] = {}
        for layer in range(layers):
            keys = [key for key in shapes if f".{layer}." in key]
            shard = f"layer-{layer}.safetensors"
            save_file({key: torch.randn(shapes[key]).bfloat16() for key in keys}, folder / name / shard)
            index |= dict.fromkeys(keys, shard)
        (folder / name / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def peak() -> float:
    """Return the most memory that this process has held, in megabytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / MEGABYTE


def main(layers: int = 4) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In another process, so that making the checkpoints does not count towards the peak.
        writer = multiprocessing.Process(target=write_pair, args=(folder, layers))
        writer.start()
        writer.join()
        before, start = peak(), time.perf_counter()
        extract(folder / "base", folder / "adapted", folder / "adapter")
        seconds, added = time.perf_counter() - start, peak() - before
    matrix = HIDDEN * INTERMEDIATE * 4 / MEGABYTE
    print(f"{layers} layers took {seconds:.0f} s.")
    print(f"Peak memory: {before:.0f} MB after the imports, and {added:.0f} MB more while extracting.")
    print(f"That is {added / matrix:.1f} float32 matrices of {matrix:.0f} MB.")


if __name__ == "__main__":
    typer.run(main)
