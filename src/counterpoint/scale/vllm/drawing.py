"""Draws one token for both halves of each pair, with the rules and the sampler of our own engine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from counterpoint.errors import GenerationError, describe
from counterpoint.methods import Opening, parse_method
from counterpoint.methods.apply import no_finite_score
from counterpoint.models.loading import LoadSettings, load_tokenizer
from counterpoint.output.detokenizer import TokenTexts
from counterpoint.runners.base import Output
from counterpoint.sampling import trace as notes
from counterpoint.sampling.batch import NO_TOKEN, Draw, resolve
from counterpoint.sampling.grammar import Grammars
from counterpoint.sampling.sampler import Sampler
from counterpoint.scale.vllm.messages import OUT_OF_STEP, TWIN, Note, Order, Reader


@dataclass
class _Half:
    tokens: list[int]
    prompt_length: int


class _Text:
    def __init__(self, order: Order, opening: Opening, reader: Reader, grammars: Grammars) -> None:
        options, prompt_length = order.options, len(opening.prompts[0])
        self.method = parse_method(order.method)
        grammar = grammars.compile(options.response_format, order.phase) if options.has_grammar else None
        self.sampler = Sampler(options, reader.eos, prompt_length, order.sample_index, grammar)
        # One for each position, because a preemption can take tokens back.
        self.states = [self.method.opening_state(opening)]


class Drawer:
    def __init__(self, reader: Reader) -> None:
        settings = LoadSettings(reader.revision, trust_remote_code=reader.trust_remote_code)
        tokenizer = load_tokenizer(reader.tokenizer, settings)
        self._reader = reader
        self._token_texts = TokenTexts(tokenizer)
        self._grammars = Grammars(tokenizer, reader.vocabulary_size, reader.eos)
        self._orders: dict[str, Order] = {}
        self._texts: dict[str, _Text] = {}
        self._halves: dict[str, _Half] = {}

    def add(self, name: str, order: Order | None, tokens: Sequence[int], prompt_length: int) -> None:
        """A request that is new, or that resumes after a preemption."""
        if order:
            self._orders[name] = order
        if order or name.endswith(TWIN):
            self._halves[name] = _Half(list(tokens), prompt_length)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            for table in (self._orders, self._texts, self._halves):
                table.pop(name, None)

    def draw(self, logits: Tensor, rows: Mapping[str, int]) -> tuple[dict[int, int], dict[str, Note]]:
        """`rows` are those that sample in this step. Returns tokens by row, and notes by request."""
        draws: dict[str, Draw] = {}
        noted: dict[str, Note] = {}
        tokens: dict[int, int] = {}
        # In the batch's order, so that every rank groups and rounds alike.
        for name in (name for name in rows if name in self._orders):
            try:
                draws[name] = self._prepare(name, logits, rows)
            except Exception as error:
                noted[name] = Note(error=describe(error))
        resolve(list(draws.values()))
        for name, draw in draws.items():
            try:
                noted[name] = note = self._note(draw)
                self._texts[name].states[draw.position + 1 :] = [draw.verdict.state(draw.first_row)]
            except Exception as error:
                noted[name] = Note(error=describe(error))
                continue
            for half in self._names(name):
                self._halves[half].tokens.append(note.token)
                tokens[rows[half]] = note.token
        return tokens, noted

    def _names(self, name: str) -> list[str]:
        return [name] if self._orders[name].twin_prompt is None else [name, name + TWIN]

    def _prepare(self, name: str, logits: Tensor, rows: Mapping[str, int]) -> Draw:
        names, lead = self._names(name), self._halves[name]
        if name not in self._texts:
            order = self._orders[name]
            prompts = [lead.tokens[: lead.prompt_length], order.twin_prompt]
            opening = Opening([own for own in prompts if own is not None], self._token_texts.name)
            self._texts[name] = _Text(order, opening, self._reader, self._grammars)
        text, written = self._texts[name], lead.tokens[lead.prompt_length :]
        if not all(own in rows for own in names) or len(written) >= len(text.states):
            raise GenerationError(OUT_OF_STEP)
        if (twin := self._halves[names[-1]]).tokens[twin.prompt_length :] != written:
            raise GenerationError(OUT_OF_STEP)
        outputs = [Output(logits[rows[own]][None]) for own in names]
        position, size = len(written), self._reader.vocabulary_size
        return Draw(
            text.method,
            text.sampler,
            size,
            outputs,
            position,
            lead.tokens,
            len(lead.tokens),
            text.states[position],
        )

    def _note(self, draw: Draw) -> Note:
        if draw.error:
            raise draw.error
        if (token := draw.tokens[0]) == NO_TOKEN:
            raise no_finite_score(draw.method)
        at = draw.verdict, draw.first_row, draw.outputs[0].logits[0], draw.seen_at(0), draw.position
        trace, logprobs = notes.take(draw.sampler, self._token_texts, token, *at)
        return Note(position=draw.position, token=token, gate=draw.gates[0], trace=trace, logprobs=logprobs)
