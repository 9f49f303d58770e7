"""A checkpoint of any shape with random weights, so that it can be timed offline."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from counterpoint.models.hub import auto_class, loading, locate
from counterpoint.models.loading import LoadSettings, choose_device, choose_dtype


def write_random_model(configuration: str, folder: Path, settings: LoadSettings) -> None:
    """Save a model with random weights and a made-up tokenizer into `folder`.

    `configuration` is a config.json, a folder that holds one, or a hub id.
    """
    source = configuration if Path(configuration).is_file() else locate(configuration)
    trust = settings.trust_remote_code
    with loading(source):
        config = AutoConfig.from_pretrained(source, revision=settings.revision, trust_remote_code=trust)
        device = choose_device(settings.device)
        dtype = choose_dtype(settings.dtype, device)
        torch.manual_seed(0)
        with torch.device(device):
            dtype = config.dtype or torch.bfloat16 if dtype == "auto" else dtype
            model = auto_class(config).from_config(config, dtype=dtype, trust_remote_code=trust)
    model.save_pretrained(folder)
    size = config.get_text_config(decoder=True).vocab_size
    numbered_tokenizer(size).save_pretrained(folder)


def numbered_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Return a tokenizer whose words are w0, w1 and so on."""
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words)
