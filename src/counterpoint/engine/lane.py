"""A branch at work: its tokens, how many of them are cached, and what is wanted of the model."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from counterpoint.runners.base import Cache, Feed, Output, Runner, Variant

# More uncached tokens than this are a prompt, and not a token and its draft.
PROMPT_TOKENS = 16


@dataclass(eq=False)
class Lane:
    """A job asks it for outputs, the scheduler feeds its uncached tokens, and the job takes the outputs."""

    runner: Runner
    tokens: list[int]
    variant: Variant = None
    exits: tuple[int, ...] = ()
    hidden_layers: tuple[int, ...] = (-1,)
    """The layers whose hidden states `ask` asks for."""
    source: Sequence[int] = ()
    """The encoder's input, for a model that has one."""
    cache_salt: str | None = None
    """It shares caches and outputs only with lanes that have the same."""
    is_private: bool = False
    """Whether nothing of it is kept once its job has ended."""
    origin: Lane | None = None
    """A lane whose tokens begin this one's. A lost cache is rebuilt as a fork of that lane's."""
    lender: Lane | None = None
    """A lane with the same tokens, whose cache this one reads in place of having its own."""
    cache: Cache | None = field(default=None, init=False)
    waits_for_shared_output: bool = field(default=False, init=False)
    """Another lane is computing what this one asks."""
    prompt_end: int = field(default=0, init=False)
    """Where the prompt that it last read ends. It is 0 once the prefix cache has been offered that."""
    _served_from_cache: bool = field(default=False, init=False)
    _logits: int = field(default=0, init=False)
    _hidden: int = field(default=0, init=False)
    _outputs: list[Output] = field(default_factory=list, init=False)

    def ask(self, logits: int = 1, hidden: int = 0) -> Lane:
        """Asks for the logits and hidden states of that many of the last positions."""
        self._logits, self._hidden = logits, hidden
        self._rewind()
        return self

    def take(self) -> Output:
        """What was asked for, once the lane has caught up."""
        parts, self._outputs = self._outputs, []
        self._logits = self._hidden = 0
        self._served_from_cache = self.waits_for_shared_output = False
        return Output.joined(parts)

    def peek(self) -> Output:
        """The same, but the outputs stay to be taken."""
        self._outputs = [Output.joined(self._outputs)]
        return self._outputs[0]

    def receive_cached(self, output: Output) -> None:
        """Takes what was asked for from the logits cache. Its own KV cache stays behind."""
        self._outputs, self._served_from_cache = [output], True

    @property
    def output_key(self) -> Hashable | None:
        """All that decides the outputs which are asked for, or `None` if they cannot be shared."""
        if self.lender or self.is_private or not (self._logits or self._hidden):
            return None
        text = tuple(self.source), tuple(self.tokens)
        asked = self._logits, self._hidden, self.exits, self.hidden_layers
        return self.runner, self.variant, self.cache_salt, text, asked

    def extended(self, tokens: Sequence[int], *, origin: Lane | None, lender: Lane | None = None) -> Lane:
        """A new lane with further tokens, which shares this one's cache."""
        lane = replace(self, tokens=[*self.tokens, *tokens], origin=origin, lender=lender)
        if self.cache is not None:
            lane.cache = self.cache.fork(self.cache.length)
        return lane

    def release(self) -> None:
        """Frees the cache. The lane keeps its tokens and what was asked, so it can be computed again."""
        if self.cache is not None:
            self.cache.release()
        self.cache = None
        self._outputs, self._served_from_cache = [], False

    def truncate(self, length: int) -> None:
        """Drops the tokens from `length` on."""
        del self.tokens[length:]
        self._rewind()

    def adopt(self, donor: Lane, length: int) -> None:
        """Replaces its cache with a fork of one that begins with the same `length` tokens."""
        assert donor.cache is not None
        self.release()  # first, because a runner may have room for only so many caches
        self.cache = donor.cache.fork(length)

    @property
    def cached(self) -> int:
        """How many of its tokens are in its cache."""
        return self.cache.length if self.cache else 0

    @property
    def reusable(self) -> int:
        """How many of its first tokens may come from another text's cache."""
        return self._before_outputs if self.runner.forks_freely and not self.lender else 0

    @property
    def _before_outputs(self) -> int:
        """The tokens before the first whose outputs are wanted."""
        return len(self.tokens) - max(self._logits, self._hidden)

    @property
    def settled(self) -> int:
        """Its cached tokens before any whose logits are wanted. A borrower reads the cache from there."""
        return min(self.cached, len(self.tokens) - self._logits)

    @property
    def uncached(self) -> int:
        """How many tokens the model must still read before the outputs are there."""
        if self._served_from_cache:
            return 0
        if self.lender:
            return 0 if self._outputs else self._logits
        return len(self.tokens) - self.cached

    def reserve(self) -> bool:
        """Makes room for all its tokens. Its origin, if it needs one, must have caught up."""
        if self.lender:
            return True
        if self.cache is None:
            shared = self.origin.cache if self.origin else None
            if shared:
                self.cache = shared.fork(self._before_outputs)
            else:
                self.cache = self.runner.new_cache(self.source, self.variant)
        return self.cache.reserve(len(self.tokens))

    def next_feed(self, allowance: int) -> Feed:
        """The next chunk of its uncached tokens, in a step that has room for `allowance` more."""
        total = len(self.tokens)
        if self.lender:
            assert self.lender.cache is not None
            start = total - self._logits
            return Feed(
                self.lender.cache,
                self.tokens[start:],
                self._logits,
                variant=self.variant,
                borrowed_from=start,
            )
        assert self.cache is not None
        start = self.cache.length
        if total - start > PROMPT_TOKENS and self.origin is None:
            self.prompt_end = total
        end = start + self.runner.chunk(start, total, allowance)
        logits = max(0, end - max(start, total - self._logits))
        hidden = max(0, end - max(start, total - self._hidden))
        exits = self.exits if logits else ()
        tokens = self.tokens[start:end]
        return Feed(self.cache, tokens, logits, hidden, exits, self.variant, hidden_layers=self.hidden_layers)

    def receive(self, output: Output) -> None:
        """Keeps the runner's output for one chunk."""
        if len(output.logits) or output.hidden is not None:
            self._outputs.append(output)

    def _rewind(self) -> None:
        if self.cache is not None:
            self.cache.truncate(self._before_outputs)


def extend_all(lanes: Sequence[Lane], tokens: Sequence[int], origins: Sequence[Lane]) -> list[Lane]:
    """Forks every branch of one text. The main branch comes first, and is the only one that lends."""
    forks: list[Lane] = []
    for lane, origin in zip(lanes, origins, strict=True):
        if lane.lender:
            forks.append(lane.extended(tokens, origin=None, lender=forks[0]))
        else:
            forks.append(lane.extended(tokens, origin=origin))
    return forks
