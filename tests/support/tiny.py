"""Tiny random models and tokenizers, built on the spot."""

import copy
import math

import torch
from families import FAMILIES, Family
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

BOS, EOS, TURN, END = range(4)
SPECIAL = ["<s>", "</s>", "<|turn|>", "<|end|>"]
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("Ġ", "a"), ("e", "r"), ("o", "n"), ("Ġ", "y")]
VOCABULARY = len(SPECIAL) + 256 + len(MERGES)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def byte_tokenizer(chat_template=None):
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in MERGES)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return _finish(backend, chat_template)


def sentencepiece_tokenizer(chat_template=None):
    """Marks spaces and falls back to bytes, as Llama 2's and Mistral's do."""
    pieces = ["▁", *map(chr, range(33, 127)), "▁a", "▁t"]
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "t")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _finish(backend, chat_template)


def word_tokenizer(size, prefix="w"):
    tokens = [*SPECIAL, *(f"{prefix}{index}" for index in range(len(SPECIAL), size))]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, tokens[-1]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return _finish(backend, None)


def _finish(backend, chat_template):
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = chat_template
    return tokenizer


IDS = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}


def random_model(family="llama", seed=0, **changes):
    """A model of a row of `FAMILIES`, or of any `model_type` whose sizes are among the `changes`."""
    row = FAMILIES.get(family, Family(family, "stock", {}))
    settings, auto = copy.deepcopy(IDS | row.config | changes), AutoModelForCausalLM
    if row.whole is not None:
        settings, auto = copy.deepcopy(row.whole) | {"text_config": settings}, AutoModelForImageTextToText
    config = AutoConfig.for_model(row.model_type or family, **settings)
    return randomise(auto.from_config(config, attn_implementation="eager"), seed)


@torch.no_grad()
def randomise(model, seed=0):
    """The usual small weights give near-uniform output that ignores the prompt, and so test nothing."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or name.endswith("bias"):
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.3)
    return model.eval()


@torch.no_grad()
def perturbed(model, seed=1, scale=0.1, rank=None, only=""):
    """A copy with changed matrices, standing in for the base of a fine-tune."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for name, parameter in other.named_parameters():
        if parameter.ndim == 2 and only in name:
            (rows, columns), inner = parameter.shape, rank or 64
            left, right = (torch.randn(size, inner, generator=generator) for size in (rows, columns))
            parameter += left @ right.T * scale / math.sqrt(inner)
    return other


@torch.no_grad()
def constant_model(probabilities, rest=1e-9):
    """Gives the same distribution, {token: probability}, whatever it reads."""
    model = random_model("gpt2", tie_word_embeddings=False)
    model.transformer.ln_f.weight.zero_()
    model.transformer.ln_f.bias.copy_(torch.eye(32)[0])
    model.lm_head.weight[:, 0] = torch.tensor([probabilities.get(t, rest) for t in range(VOCABULARY)]).log()
    return model


def save(folder, model, tokenizer=None, **settings):
    model.save_pretrained(folder, **settings)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)
