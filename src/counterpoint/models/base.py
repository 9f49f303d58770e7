"""What the planner needs of a model, whichever runtime holds its weights."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from counterpoint.errors import InputError
from counterpoint.methods.base import ExtractedFrom
from counterpoint.models.adapter_folder import AdapterRecord
from counterpoint.models.info import ModelInfo


class Model(ABC):
    """A model's facts, its tokenizer, and the adapters that it can take."""

    def __init__(self, info: ModelInfo, tokenizer: PreTrainedTokenizerBase) -> None:
        self.info = info
        self.tokenizer = tokenizer

    @abstractmethod
    def digests(self, layers: Collection[str]) -> dict[str, str] | None:
        """A fingerprint of at least those layers' matrices, for checking an adapter. `None` if quantised."""

    @abstractmethod
    def extract_adapter(self, wanted: ExtractedFrom) -> Path:
        """The folder of the adapter that takes this model towards a base, extracted on first use."""

    @abstractmethod
    def load_adapter(self, folder: Path, record: AdapterRecord) -> Any:
        """Loads an adapter that `extract` wrote, in the form that this model's engine takes."""

    @abstractmethod
    def without_served_adapter(self) -> Any:
        """In the same form: the base of a model that is itself a PEFT adapter."""

    def check_shares_vocabulary(self, name: str, vocabulary: Mapping[str, int]) -> None:
        """Refuses a second model, `name`, that would read any of this one's tokens as another."""
        theirs = {index: token for token, index in vocabulary.items()}
        for token, index in sorted(self.tokenizer.get_vocab().items(), key=lambda item: item[1]):
            # A GGUF file spells the spaces in added tokens out, where SentencePiece marks them.
            same = index in theirs and theirs[index].replace("▁", " ") == token.replace("▁", " ")
            if index < self.info.vocabulary_size and not same:
                other_index = vocabulary.get(token)
                difference = "lacks it" if other_index is None else f"has it at {other_index}"
                raise InputError(
                    f"The tokenizers do not match: {self.info.name} has the token {token!r} at {index}, and "
                    f"{name} {difference}. Use two models with one tokenizer, such as two sizes of a family."
                )
