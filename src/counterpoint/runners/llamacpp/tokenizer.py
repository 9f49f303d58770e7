"""A GGUF file's tokenizer and chat template, as a transformers tokenizer.

llama.cpp splits text into tokens, because the file only names its rules for that. Turning tokens into text
needs no rules, so the `tokenizers` library does it, and transformers' chat and response code works unchanged.
"""

import ctypes
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import llama_cpp
import regex
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import BatchEncoding, PreTrainedTokenizerFast

from counterpoint.errors import InputError
from counterpoint.runners.llamacpp.weights import Weights

# llama.cpp's regular expressions recurse for each character of a word, and a long enough word overflows the
# stack. So text that goes on for longer than this with no space between words is tokenised in pieces.
LONGEST_STRETCH = 2000
_WORD_GAP = regex.compile(r"(?<=\S)(?= \w)")
# A piece ends before punctuation if it can, because a token ends there anyway.
_PIECE = regex.compile(
    rf".{{1,{LONGEST_STRETCH}}}(?:\Z|(?<=\p{{L}})(?=\p{{P}}))|.{{{LONGEST_STRETCH}}}", regex.DOTALL
)
_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SAMPLE = "The café opens at 9.\n"
# How far past characters that the vocabulary lacks the next token is looked for, in bytes.
_SKIPPED_BYTES = 256


class GgufTokenizer(PreTrainedTokenizerFast):
    """The tokenizer of `weights`. It takes one text or a list of texts, and neither pads nor truncates."""

    def __init__(self, weights: Weights, name: str) -> None:
        self._weights = weights
        self._vocabulary = weights.vocabulary
        kinds = [llama_cpp.llama_vocab_get_attr(self._vocabulary, token) for token in range(weights.tokens)]
        while kinds and kinds[-1] & llama_cpp.LLAMA_TOKEN_ATTR_UNUSED:
            kinds.pop()  # the output head's padding
        self._kinds = kinds
        self.vocabulary_size = len(kinds)
        self._adds_space = self.token_bytes(self._split("a")).startswith(b" ")
        super().__init__(  # type: ignore[no-untyped-call]
            tokenizer_object=self._decoding_tokenizer(name),
            name_or_path=name,
            chat_template=self._chat_templates(),
            bos_token=self._named_token("bos"),
            eos_token=self._named_token("eos"),
        )

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The tokens at which llama.cpp ends an answer."""
        tokens = range(len(self._kinds))
        return tuple(token for token in tokens if llama_cpp.llama_vocab_is_eog(self._vocabulary, token))

    def tokenize(self, text: str, *unused: Any, **settings: Any) -> list[str]:
        """Return the spelling of each token of a text."""
        tokens = self.encode(text, add_special_tokens=settings.get("add_special_tokens", False))
        return [self._spelling(token) for token in tokens]

    def token_bytes(self, tokens: Sequence[int]) -> bytes:
        """Return the exact bytes that these tokens stand for."""
        pieces = []
        for token in tokens:
            if not 0 <= token < self._weights.tokens:  # llama.cpp would abort
                raise InputError(f"There is no token {token}.")
            size = -llama_cpp.llama_token_to_piece(self._vocabulary, token, None, 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            llama_cpp.llama_token_to_piece(self._vocabulary, token, buffer, size, 0, True)
            pieces.append(buffer.raw)
        return b"".join(pieces)

    def grammar_vocabulary(self, eos: Sequence[int]) -> Any:
        """Return llguidance's view of this tokenizer."""
        from llguidance import LLTokenizer, TokenizerWrapper

        # `llguidance.llamacpp` would hand a schema's strings to llama.cpp whole, however long they are.
        return LLTokenizer(TokenizerWrapper(_GrammarTokenizer(self, eos[0])), eos_token=list(eos))

    def _encode_plus(self, text: Any, text_pair: Any = None, **settings: Any) -> BatchEncoding:  # type: ignore[override]
        """What `encode` and a call come down to in transformers."""
        pads = settings.get("padding_strategy", "do_not_pad") != "do_not_pad"
        truncates = settings.get("truncation_strategy", "do_not_truncate") != "do_not_truncate"
        if text_pair is not None or pads or truncates:
            raise InputError(
                "A GGUF model's tokenizer takes no pairs of texts, and does not pad or truncate."
            )
        adds_start = settings.get("add_special_tokens") and llama_cpp.llama_vocab_get_add_bos(
            self._vocabulary
        )
        start = [llama_cpp.llama_vocab_bos(self._vocabulary)] if adds_start else []
        texts = [text] if isinstance(text, str) else list(text)
        controls = not settings.get("split_special_tokens")
        splits = [self._split(one, controls) for one in texts]
        fields: dict[str, list[Any]] = {"input_ids": [start + tokens for tokens in splits]}
        fields["attention_mask"] = [[1] * len(tokens) for tokens in fields["input_ids"]]
        if settings.get("return_offsets_mapping"):
            pairs = zip(texts, splits, strict=True)
            fields["offset_mapping"] = [[(0, 0)] * len(start) + self._spans(*pair) for pair in pairs]
        if isinstance(text, str) and not settings.get("return_tensors"):
            fields = {name: rows[0] for name, rows in fields.items()}
        return BatchEncoding(fields, tensor_type=settings.get("return_tensors"))

    def _split(self, text: str, controls: bool = True) -> list[int]:
        """With `controls`, the spelling of a control token is that token."""
        # The other kinds use no regular expressions, and would put a space at each cut.
        is_bpe = llama_cpp.llama_vocab_type(self._vocabulary) == llama_cpp.LLAMA_VOCAB_TYPE_BPE
        cuts = []
        if is_bpe and len(text) > LONGEST_STRETCH:
            # llama.cpp reads the text between two added tokens by itself, and no cut may fall inside one.
            added = self._added_pattern.finditer(text) if controls else ()
            edges = [0, *(edge for token in added for edge in token.span()), len(text)]
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                cuts += _cuts(text, start, end)
        tokens: list[int] = []
        for start, end in pairwise([0, *cuts, len(text)]):
            tokens += self._split_bytes(text[start:end].encode(), controls, room=end - start + 1)
        return tokens

    @cached_property
    def _added_pattern(self) -> Any:
        return regex.compile(r"\L<added>", added=list(self.get_added_vocab()) or ["\0"])

    def _split_bytes(self, text: bytes, controls: bool, room: int) -> list[int]:
        tokens = (ctypes.c_int32 * room)()
        count = llama_cpp.llama_tokenize(self._vocabulary, text, len(text), tokens, room, False, controls)
        return list(tokens[:count]) if count >= 0 else self._split_bytes(text, controls, room=-count)

    def _spans(self, text: str, tokens: Sequence[int]) -> list[tuple[int, int]]:
        """Where each token starts and ends in the text, in characters."""
        encoded = text.encode()
        characters = [index for index, character in enumerate(text) for _ in character.encode()]
        characters.append(len(text))
        spans, position = [], 0
        for token in tokens:
            piece = self.token_bytes([token])
            if self._adds_space and not encoded.startswith(piece, position):
                piece = piece.removeprefix(b" ")
            start = encoded.find(piece, position, position + _SKIPPED_BYTES + len(piece))
            if start < 0 or not piece:
                spans.append((characters[position], characters[position]))
            else:
                position = start + len(piece)
                spans.append((characters[start], characters[position - 1] + 1))
        return spans

    def _spelling(self, token: int) -> str:
        return str(llama_cpp.llama_vocab_get_text(self._vocabulary, token).decode(errors="replace"))

    def _named_token(self, role: str) -> str | None:
        """Read from the header, since llama.cpp makes up a token for a file that names none."""
        token = self._weights.metadata(f"tokenizer.ggml.{role}_token_id")
        return self._spelling(int(token)) if token and int(token) < len(self._kinds) else None

    def _chat_templates(self) -> str | dict[str, str] | None:
        default, for_tools = self._chat_template(None), self._chat_template(b"tool_use")
        return {"default": default, "tool_use": for_tools} if default and for_tools else default

    def _chat_template(self, name: bytes | None) -> str | None:
        stored = llama_cpp.llama_model_chat_template(self._weights.pointer, name)
        if not stored:
            return None
        template, start = str(stored.decode(errors="replace")), self._named_token("bos")
        # llama.cpp adds the BOS to a chat too, so some files' templates leave it out.
        adds_start = start and llama_cpp.llama_vocab_get_add_bos(self._vocabulary)
        if adds_start and "bos_token" not in template and str(start) not in template:
            return "{{ bos_token }}" + template
        return template

    def _decoding_tokenizer(self, name: str) -> Tokenizer:
        spellings = [self._spelling(token) for token in range(len(self._kinds))]
        backend = Tokenizer(models.BPE({spelling: token for token, spelling in enumerate(spellings)}, []))
        backend.add_tokens(
            [
                AddedToken(spelling, special=bool(kind & _SPECIAL), normalized=False)
                for spelling, kind in zip(spellings, self._kinds, strict=True)
                if kind & (_SPECIAL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)
            ]
        )
        # A vocabulary spells its tokens as GPT-2 does, or as SentencePiece does.
        sentencepiece = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        first_space = [decoders.Strip(" ", 1, 0)] if self._adds_space else []
        sample = self._split(_SAMPLE)
        for steps in (_byte_level_steps(backend), sentencepiece):
            backend.decoder = decoders.Sequence([*steps, *first_space])
            if backend.decode(sample, skip_special_tokens=False) == _SAMPLE:
                return backend
        kind = self._weights.metadata("tokenizer.ggml.model")
        raise InputError(f"The tokenizer of {name} is of a kind that Counterpoint cannot read: {kind}.")


class _GrammarTokenizer:
    """A tokenizer in the form that llguidance's `TokenizerWrapper` takes."""

    def __init__(self, tokenizer: GgufTokenizer, eos: int) -> None:
        self._encode = partial(tokenizer.encode, add_special_tokens=False, split_special_tokens=True)
        self._anchor = tokenizer.encode("\x02", add_special_tokens=False)
        self.eos_token_id, self.bos_token_id = eos, None
        self.tokens = [tokenizer.token_bytes([token]) for token in range(tokenizer.vocabulary_size)]
        self.special_token_ids = [
            token
            for token, added in tokenizer.added_tokens_decoder.items()
            if added.special or (added.content.startswith("<") and added.content.endswith(">"))
        ]

    def __call__(self, text: bytes) -> list[int]:
        # After an anchor, because some tokenizers put a space before the start of a text.
        anchored, count = self._encode(f"\x02{text.decode()}"), len(self._anchor)
        return list(anchored[count:] if anchored[:count] == self._anchor else self._encode(text.decode()))


def _byte_level_steps(backend: Tokenizer) -> list[Any]:
    """An added token is plain text. One such as "ö" is respelled, or it would be read as a byte's name."""
    speller, alphabet = (
        pre_tokenizers.ByteLevel(False, use_regex=False),
        set(pre_tokenizers.ByteLevel.alphabet()),
    )
    steps = []
    for added in backend.get_added_tokens_decoder().values():
        if not added.content.isascii() and set(added.content) <= alphabet:
            ((spelling, _),) = speller.pre_tokenize_str(added.content)
            steps.append(decoders.Replace(Regex(rf"\A{regex.escape(added.content)}\z"), spelling))
    return [*steps, decoders.ByteLevel()]


def _cuts(text: str, first: int, last: int) -> list[int]:
    """Where to cut the text between these two places, so that no stretch is too long."""
    gaps = [first, *(gap.start() for gap in _WORD_GAP.finditer(text, first, last)), last]
    cuts = []
    for start, end in pairwise(gaps):
        if end - start > LONGEST_STRETCH:
            cuts += [piece.start() for piece in _PIECE.finditer(text, start, end)][1:]
    return cuts
