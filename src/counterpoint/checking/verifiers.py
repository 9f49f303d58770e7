"""Published checkers, which give a second opinion on each claim: NLI models, MiniCheck and LettuceDetect."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from counterpoint.checking.sources import DocumentIndex
from counterpoint.errors import InputError
from counterpoint.models.hub import loading, locate, read_config
from counterpoint.prompts.encoder import TextEncoder
from counterpoint.prompts.inline import SEPARATOR
from counterpoint.sentences import Edges
from counterpoint.transfers import upload
from counterpoint.words import find_words

SUPPORT_LABELS = ("entailment", "entailed", "supported", "consistent")
CLOSEST_SENTENCES = 3
# Tokens left for special tokens and a prefix, and for a part that tokenises longer by itself.
SPARE_TOKENS = 16
# A verifier that is surer than this, in log-odds, is taken to be this sure.
MAX_LOG_ODDS = 8.0
# MiniCheck's Flan-T5 answers 0 or 1, and these are the first tokens of the two.
T5_VERDICT_TOKENS = [3, 209]


def support_label(labels: Mapping[str, int]) -> int | None:
    """Return the index of the label that means "supported" in a model's `label2id`, if one says so."""
    known = {label.lower(): int(index) for label, index in labels.items()}
    return next((known[label] for label in SUPPORT_LABELS if label in known), None)


def has_unnamed_labels(labels: Mapping[str, int]) -> bool:
    """Whether there are two labels with no names, as MiniCheck's and LettuceDetect's checkpoints have."""
    return {label.lower() for label in labels} in ({"0", "1"}, {"label_0", "label_1"})


def token_chunks(tokenizer: Any, text: str, size: int, overlap: int) -> Iterator[Edges]:
    """Yield the places of parts of `size` tokens that cover the text. Neighbours share `overlap`."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    spans = encoded["offset_mapping"]
    for start in range(0, max(len(spans) - overlap, min(len(spans), 1)), size - overlap):
        yield spans[start][0], spans[start : start + size][-1][1]


class Verifier(ABC):
    """A model that judges claims against documents. `label` is the index of its "supported" output."""

    max_tokens: ClassVar[int] = 512
    weights: ClassVar[tuple[float, float, float]] = (0.5, 0.5, 0.0)
    """For the joint log-odds: the weight of ours, the weight of its own, and a constant."""

    def __init__(self, model: Any, tokenizer: Any, label: int) -> None:
        self._model, self._tokenizer, self._label = model, tokenizer, label
        self._encoder = TextEncoder(tokenizer)
        positions = getattr(model.config, "max_position_embeddings", None) or self.max_tokens
        self._room = min(tokenizer.model_max_length, positions, self.max_tokens) - SPARE_TOKENS

    @torch.inference_mode()
    def log_odds(self, index: DocumentIndex, question: str, answer: str, claims: Sequence[Edges]) -> Tensor:
        """Return [claims], on the verifier's device: the log-odds that the documents support each."""
        found = self._judge(index, question, self._encoder.without_control_tokens(answer), claims)
        return found.clamp(-MAX_LOG_ODDS, MAX_LOG_ODDS)

    def joined(self, ours: Sequence[float], its_own: Sequence[float]) -> list[float]:
        """Return each claim's log-odds by `ours` and by this verifier's together."""
        our_weight, weight, bias = self.weights
        return [
            our_weight * first + weight * second + bias for first, second in zip(ours, its_own, strict=True)
        ]

    @abstractmethod
    def _judge(self, index: DocumentIndex, question: str, answer: str, claims: Sequence[Edges]) -> Tensor: ...

    def _parts(self, text: str, share: float) -> list[Edges]:
        """Overlapping parts that each take up to this share of the window, so that nothing is cut."""
        size = max(int(self._room * share), 1)
        return list(token_chunks(self._tokenizer, text, size, size // 8))

    def _texts(self, text: str, share: float) -> list[str]:
        text = self._encoder.without_control_tokens(text)
        return [text[start:end] for start, end in self._parts(text, share)] or [text]

    def _run(self, inputs: Mapping[str, Tensor]) -> Tensor:
        # Nothing is padded, and transformers would read a mask from the device to find that out.
        on_device = {
            name: upload(inputs[name], self._model.device) for name in inputs.keys() - {"attention_mask"}
        }
        logits: Tensor = self._model(**on_device).logits[0]
        return logits.float()

    def _for_support(self, logits: Tensor) -> Tensor:
        """The log-odds of the "supported" label, from logits whose last dimension is the labels."""
        others = [label for label in range(logits.shape[-1]) if label != self._label]
        return logits[..., self._label] - logits[..., others].logsumexp(-1)


class SentenceVerifier(Verifier):
    """MiniCheck's kind: it reads a part of the documents and one claim as one text."""

    def _judge(self, index: DocumentIndex, question: str, answer: str, claims: Sequence[Edges]) -> Tensor:
        found = []
        for start, end in claims:
            premises = self._premises(index, answer[start:end])
            # Any premise may support a claim, and every part of a long claim needs one.
            parts = self._texts(answer[start:end], 1 / 4)
            pairs = torch.stack([self._pair(premise, part) for part in parts for premise in premises])
            found.append(pairs.view(len(parts), -1).amax(1).amin())
        return torch.stack(found)

    def _premises(self, index: DocumentIndex, claim: str) -> list[str]:
        return self._texts(SEPARATOR.join(index.documents.values()), 3 / 4)

    def _pair(self, premise: str, claim: str) -> Tensor:
        text = f"{premise}{self._tokenizer.eos_token or self._tokenizer.sep_token}{claim}"
        if not self._model.can_generate():
            return self._for_support(self._run(self._tokenizer(text, return_tensors="pt")))
        inputs = self._tokenizer(f"predict: {text}", return_tensors="pt", return_token_type_ids=False)
        logits = self._run({**inputs, "decoder_input_ids": torch.zeros(1, 1, dtype=torch.long)})
        return self._for_support(logits[0, T5_VERDICT_TOKENS])


class NliVerifier(SentenceVerifier):
    """An NLI model. It learnt from short premises, so it reads only the sentences closest to the claim."""

    # Fitted for a small NLI model, which calls much that is supported neutral.
    weights = (1.1, 0.3, 0.9)

    def _premises(self, index: DocumentIndex, claim: str) -> list[str]:
        closest = index.closest(find_words(claim), CLOSEST_SENTENCES) or index.sentences[:CLOSEST_SENTENCES]
        in_order = sorted(closest, key=lambda sentence: (sentence.document, sentence.start))
        texts = dict.fromkeys([*map(index.text, closest[:1]), " ".join(map(index.text, in_order))])
        return [part for text in texts for part in self._texts(text, 3 / 4)]

    def _pair(self, premise: str, claim: str) -> Tensor:
        return self._for_support(self._run(self._tokenizer(premise, claim, return_tensors="pt")))


class TokenVerifier(Verifier):
    """LettuceDetect's kind: it reads the documents and the whole answer, and judges each token."""

    max_tokens = 4096

    def _judge(self, index: DocumentIndex, question: str, answer: str, claims: Sequence[Edges]) -> Tensor:
        passages = "\n".join(f"passage {place + 1}: {text}" for place, text in index.documents.items())
        asked = self._texts(question, 1 / 8)[-1]
        by_part = []
        for part in self._texts(passages, 1 / 2):
            context = f"{asked}\n{part}".lstrip()
            pieces = [self._tokens(context, answer, edges, claims) for edges in self._parts(answer, 3 / 8)]
            by_part.append(torch.cat(pieces, dim=1).amin(1))
        # A claim is as good as its worst token, by the part of the documents that suits it best.
        return torch.stack(by_part).amax(0)

    def _tokens(self, context: str, answer: str, piece: Edges, claims: Sequence[Edges]) -> Tensor:
        """[claims, tokens]: the log-odds of a piece of the answer, and infinity outside each claim."""
        start, end = piece
        inputs = self._tokenizer(context, answer[start:end], return_offsets_mapping=True, return_tensors="pt")
        of_answer = torch.tensor([sequence == 1 for sequence in inputs.sequence_ids()])
        spans, edges = inputs.pop("offset_mapping")[0] + start, torch.tensor(claims)
        inside = of_answer & (spans[:, 0] < edges[:, 1:]) & (spans[:, 1] > edges[:, :1])
        log_odds = self._for_support(self._run(inputs))
        return log_odds.where(upload(inside, log_odds.device), torch.inf)


def load_verifier(name: str, device: torch.device) -> Verifier:
    """Loads a checker from the hub or a folder. Its kind is read from its `config.json`."""
    place = locate(name)
    config = read_config(place, None, False)
    labels = {text: int(index) for index, text in (config.id2label or {}).items()}
    architecture, label = "".join(config.architectures or []), support_label(labels)
    auto_class: Any
    kind: type[Verifier]
    if "TokenClassification" in architecture and len(labels) == 2:
        kind, auto_class, label = TokenVerifier, AutoModelForTokenClassification, label or 0
    elif "SequenceClassification" in architecture and label is not None and len(labels) > 1:
        kind, auto_class = NliVerifier, AutoModelForSequenceClassification
    elif "SequenceClassification" in architecture and has_unnamed_labels(labels):
        kind, auto_class, label = SentenceVerifier, AutoModelForSequenceClassification, 1
    elif "T5ForConditionalGeneration" in architecture and "minicheck" in name.lower():
        kind, auto_class, label = SentenceVerifier, AutoModelForSeq2SeqLM, 1
    else:
        raise InputError(
            f"{name} is no verifier that Counterpoint knows: it is a {architecture or config.model_type} "
            f"with the labels {', '.join(labels):.100}. "
            "Use an NLI model, MiniCheck or LettuceDetect."
        )
    with loading(name):
        model = auto_class.from_pretrained(place, dtype=torch.float32).to(device).eval()
        verifier = kind(model, AutoTokenizer.from_pretrained(place), label)
    _check_direction(verifier, name)
    return verifier


def _check_direction(verifier: Verifier, name: str) -> None:
    """Labels with no names could be the other way round, which would pass exactly what should fail."""
    stated, invented = "The bridge opened in May.", "The bridge never opened, and a storm destroyed it."
    index = DocumentIndex({0: stated})
    right, wrong = (
        verifier.log_odds(index, "", text, [(0, len(text))]).item() for text in (stated, invented)
    )
    if right < -1 and wrong > 1:
        raise InputError(
            f"{name} rejects a copied sentence and accepts a false one, so its labels are not in the usual "
            'order. In its config.json, name the right one "supported".'
        )
