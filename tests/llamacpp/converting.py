"""Makes GGUF files with llama.cpp's own converter and quantiser, as users' files are made.

The converter brings its own copy of the `gguf` package, so it runs in another process: this file as a script.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

LLAMA_CPP = Path(sys.prefix) / "source/vendor/llama.cpp"


def convert(*jobs):
    """Each job is a folder, the file to write, its type, and any further flags."""
    command = [sys.executable, __file__, json.dumps([list(map(str, job)) for job in jobs])]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-1500:]


def quantise(source, target, kind):
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), settings) == 0
    return str(target)


def _convert_here(jobs):
    sys.path.insert(0, str(LLAMA_CPP))
    import convert_hf_to_gguf as converter
    from conversion.base import TextModel
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # For some families, AutoTokenizer would add that family's tokens to the tiny tokenizer.
    AutoTokenizer.from_pretrained = PreTrainedTokenizerFast.from_pretrained

    def prepare_with_tiny_tokenizer(model, vocab_only):
        # The converter knows real tokenizers by their hashes, and must be told what the tiny one is.
        if len(json.loads((model.dir_model / "tokenizer.json").read_text())["model"]["vocab"]) < 1000:
            model.set_vocab, model.get_vocab_base_pre = model._set_vocab_gpt2, lambda _: "gpt-2"
        prepare(model, vocab_only)

    prepare, TextModel.prepare_metadata = TextModel.prepare_metadata, prepare_with_tiny_tokenizer
    for folder, target, kind, *flags in jobs:
        sys.argv = ["convert", folder, "--outfile", target, "--outtype", kind, *flags]
        converter.main()


if __name__ == "__main__":
    _convert_here(json.loads(sys.argv[1]))
