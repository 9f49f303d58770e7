"""The runner of a GGUF model: all branches of all requests in one llama.cpp pass."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from counterpoint.runners.base import Feed, Output, Runner, Variant
from counterpoint.runners.llamacpp.cache import PAGE_TOKENS, SequenceCache, pages_for
from counterpoint.runners.llamacpp.context import Row, batch_tokens
from counterpoint.runners.llamacpp.pool import Pool, max_sequences
from counterpoint.runners.llamacpp.trial import TrialFacts
from counterpoint.runners.llamacpp.weights import Weights

# On a CPU, a second row costs a third of a pass, so few drafts pay. The GPU's figure is a guess.
CPU_PASS_ROWS = 3
GPU_PASS_ROWS = 20


class LlamaCppRunner(Runner):
    """Runs `weights` on that many `threads`.

    A LoRA belongs to a whole llama.cpp context, so a variant here is a `Pool` that has one, and its feeds get
    a pass of their own. Outputs always lie on the CPU.
    """

    name = "llamacpp"

    def __init__(self, weights: Weights, facts: TrialFacts, threads: int) -> None:
        super().__init__(device=torch.device("cpu"), weight_bytes=weights.size)
        self.bytes_per_token = facts.bytes_per_token
        self.forks_freely = facts.winds_back
        self.max_caches = max_sequences(weights)
        self.pass_rows = GPU_PASS_ROWS if weights.uses_gpu else CPU_PASS_ROWS
        self.pool = Pool(weights, threads)
        self._state_bytes = facts.state_bytes
        self._weights = weights

    def new_cache(self, source: Sequence[int] = (), variant: Variant = None) -> SequenceCache:
        """Return an empty cache in the variant's pool."""
        pool = variant or self.pool
        assert isinstance(pool, Pool)
        return SequenceCache(self, pool, self._state_bytes)

    def cache_bytes(self, tokens: int) -> int:
        """Return the size of that many tokens' pages, and of a recurrent state."""
        return pages_for(tokens) * PAGE_TOKENS * self.bytes_per_token + self._state_bytes

    def spare_cache_memory(self) -> int:
        """Return half of the host's free memory, less the weights: a mapped file counts as free."""
        spare = super().spare_cache_memory()
        return spare if self._weights.uses_gpu else max(spare - self.weight_bytes // 2, spare // 4)

    def run(self, feeds: Sequence[Feed]) -> list[Output]:
        """Feed each pool's branches together. See `Runner.run`."""
        by_pool: dict[Pool, list[int]] = defaultdict(list)
        for index, feed in enumerate(feeds):
            self._check(feed)
            by_pool[_cache(feed).pool].append(index)
        outputs: dict[int, Output] = {}
        for pool, indices in by_pool.items():
            outputs.update(
                zip(indices, self._run_pool(pool, [feeds[index] for index in indices]), strict=True)
            )
        return [outputs[index] for index in range(len(feeds))]

    def _run_pool(self, pool: Pool, feeds: Sequence[Feed]) -> list[Output]:
        # Asked for hidden states, llama.cpp computes the logits of every row. So those rows go apart, last.
        tails = [max(feed.hidden, feed.logits) if feed.hidden else 0 for feed in feeds]
        ordinary: list[Row] = []
        with_states: list[Row] = []
        for feed, tail in zip(feeds, tails, strict=True):
            rows = _rows(feed)
            ordinary += rows[: len(rows) - tail]
            with_states += rows[len(rows) - tail :]
        logits, _ = self._decode(pool, ordinary, states=False)
        tail_logits, states = self._decode(pool, with_states, states=True)

        outputs, logits_end, tails_end = [], 0, 0
        for feed, tail in zip(feeds, tails, strict=True):
            feed.cache.length += len(feed.tokens)
            if tail:
                tails_end += tail
                wanted = tail_logits[tails_end - feed.logits : tails_end].clone()
                outputs.append(Output(wanted, hidden=states[tails_end - feed.hidden : tails_end]))
            else:
                logits_end += feed.logits
                outputs.append(Output(logits[logits_end - feed.logits : logits_end]))
        return outputs

    def _decode(self, pool: Pool, rows: Sequence[Row], *, states: bool) -> tuple[Tensor, Tensor]:
        """Returns the logits and hidden states of as many passes as the rows need."""
        logits, hidden = [], []
        most = batch_tokens(self._weights)
        for start in range(0, len(rows), most):
            batch = rows[start : start + most]
            if states:
                batch_logits, batch_hidden = pool.open().logits_and_states(batch)
                hidden.append(torch.from_numpy(batch_hidden))
            else:
                batch_logits = pool.open().logits(batch)
            logits.append(torch.from_numpy(batch_logits))
            pool.keep(batch)
            self.passes += 1
            self.tokens_fed += len(batch)
        return _joined(logits), _joined(hidden)

    def _check(self, feed: Feed) -> None:
        last_layer_only = feed.hidden_layers in ((-1,), (self._weights.layers,))
        if feed.exits or feed.borrowed_from is not None or (feed.hidden and not last_layer_only):
            raise ValueError("llama.cpp gives no inner layer's states, and lends no cache.")


def _cache(feed: Feed) -> SequenceCache:
    assert isinstance(feed.cache, SequenceCache)
    return feed.cache


def _rows(feed: Feed) -> list[Row]:
    cache, first_output = _cache(feed), len(feed.tokens) - feed.logits
    assert cache.sequence is not None
    return [
        Row(token, cache.length + index, cache.sequence, index >= first_output)
        for index, token in enumerate(feed.tokens)
    ]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts)) if parts else torch.empty(0)
