"""Each kind of published checker, as a tiny model with a fixed verdict."""

import tiny
import torch
from families import SIZES
from tokenizers import processors
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

NLI = ["contradiction", "entailment", "neutral"]
UNNAMED = ["LABEL_0", "LABEL_1"]
KINDS = {
    "nli": (AutoModelForSequenceClassification, NLI, 1),
    "minicheck": (AutoModelForSequenceClassification, UNNAMED, 1),
    "lettucedetect": (AutoModelForTokenClassification, UNNAMED, 0),
}


def pair_tokenizer():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B </s>",
        special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.EOS)],
    )
    return tokenizer


@torch.no_grad()
def constant(folder, auto_class, labels, winner):
    sizes = SIZES | {
        "intermediate_size": 32,
        "max_position_embeddings": 128,
        "vocab_size": tiny.VOCABULARY,
    }
    names = {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
    }
    model = auto_class.from_config(AutoConfig.for_model("bert", **sizes, **names))
    model.classifier.weight.zero_()
    model.classifier.bias.copy_(10 * torch.eye(len(labels))[winner])
    return tiny.save(folder, model, pair_tokenizer())
