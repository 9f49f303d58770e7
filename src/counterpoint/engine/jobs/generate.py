"""Greedy and sampled decoding: one text, with the same tokens appended to every branch.

Each round feeds a draft after the last token, and keeps as much of it as the method itself then draws.
"""

from collections.abc import Generator, Sequence
from typing import Any

from counterpoint.engine.jobs.base import Need, Steps
from counterpoint.engine.jobs.text import TextJob
from counterpoint.engine.lane import Lane
from counterpoint.engine.speculation import MAX_DRAFT, Draft, Drafter, NgramDrafter, RivalDrafter, break_even
from counterpoint.output.handle import TextHandle
from counterpoint.runners.base import Output
from counterpoint.sampling.batch import SampleRequest, accelerator_group_rows, apply_rule
from counterpoint.sampling.sampler import Sampler

Pending = list[Output]
"""For each branch, its output at the positions that are still to be sampled. A lazy lane may have fewer."""


class GenerateJob(TextJob):
    """Writes one text. With `speculation` it drafts tokens, and runs a second model only where it matters."""

    def __init__(
        self, lanes: Sequence[Lane], output: TextHandle, sampler: Sampler, speculation: bool
    ) -> None:
        super().__init__(lanes, output, sampler)
        self._speculation = speculation
        self._transcript = self._new_transcript()
        self._state: Any = None
        # A second model's pass is a cost of its own, so it waits until it is needed. A second branch of
        # the main model is cheaper to carry along. On an accelerator, asking costs a synchronisation.
        main, last = lanes[0], lanes[-1]
        apart = len(lanes) == 2 and last.runner is not main.runner and main.runner.device.type == "cpu"
        self._lazy_lane = last if apart and speculation and self.spec.method.can_settle else None

    def _write(self) -> Steps:
        self._state = self._opening_state()
        drafter = self._drafter()
        while not self._transcript.finish_reason:
            yield from self._round(drafter)

    def _round(self, drafter: Drafter) -> Steps:
        """Writes at least one token. As a method of its own, it lets go of the logits between rounds."""
        draft = yield from drafter.propose(self._draft_limit(), break_even(self.lanes, self.batch_size))
        pending = yield from self._run_branches(draft)
        written = yield from self._verify(draft, pending)
        self._learn(drafter, draft, written)
        self._roll_back(written[-1])

    def _run_branches(self, draft: Draft) -> Generator[Need, None, Pending]:
        """Gets each branch's outputs after the last token and after each drafted one."""
        for lane, prompt_length in zip(self.lanes, self._prompt_lengths, strict=True):
            lane.tokens[prompt_length + len(self._transcript) :] = draft.tokens
        yield [lane.ask(len(draft.tokens) + 1) for lane in self.lanes if lane is not self._lazy_lane]
        pending = [lane.take() for lane in self.lanes if lane is not self._lazy_lane]
        if self._lazy_lane:
            pending.append(Output.joined(draft.rival_rows) if draft.rival_rows else pending[0].part(0, 0))
        return pending

    def _verify(self, draft: Draft, pending: Pending) -> Generator[Need, None, list[int]]:
        """Samples and writes tokens for as long as they agree with the draft, and returns them."""
        written: list[int] = []
        while not self._transcript.finish_reason and written == draft.tokens[: len(written)]:
            if self._lazy_lane and not pending[-1].rows:
                pending[-1] = yield from self._lazy_outputs(self._lazy_lane, pending[0])
            request = self._sample_request(pending)
            yield request
            written += self._accept(request)
            pending = [output.part(request.rows, output.rows) for output in pending]
        return written

    def _learn(self, drafter: Drafter, draft: Draft, written: list[int]) -> None:
        for token in written:
            drafter.accept(token)
        self.drafted += len(draft.tokens)
        self.accepted += sum(token == guess for token, guess in zip(written, draft.tokens, strict=False))

    def _roll_back(self, last_token: int) -> None:
        """Drops the rejected part of the draft from every lane, and leaves the last token to be fed."""
        for lane, prompt_length in zip(self.lanes, self._prompt_lengths, strict=True):
            lane.truncate(prompt_length + len(self._transcript) - 1)
            lane.tokens.append(last_token)

    def _lazy_outputs(self, lane: Lane, main: Output) -> Generator[Need, None, Output]:
        """Runs the second model, unless it cannot change the next token. Then the main output stands in."""
        options, first = self.spec.options, main.part(0, 1)
        if not options.trace and options.logprobs is None:
            verdict = apply_rule(self._sample_request([first, first]))
            if self.spec.method.settled(verdict.ruling, verdict.candidates)[0]:
                return first
        yield [lane.ask(main.rows)]
        return lane.take()

    def _sample_request(self, pending: Pending) -> SampleRequest:
        # A rule with state sees the positions in turn. Where reads are free, it stops at a wrong guess.
        stops_early = self._state is not None and pending[0].logits.is_cpu
        count = 1 if stops_early else min(output.rows for output in pending)
        position = len(self._transcript)
        return SampleRequest(
            method=self.spec.method,
            sampler=self.sampler,
            vocabulary_size=self.spec.model.vocabulary_size,
            outputs=[output.part(0, count) for output in pending],
            position=position,
            seen=self.lanes[0].tokens,
            seen_count=self._prompt_lengths[0] + position,
            state=self._state,
        )

    def _accept(self, request: SampleRequest) -> list[int]:
        """Writes the sampled tokens, up to and including the first that was not guessed."""
        written = []
        for row in range(request.rows):
            chosen = request.chosen_at(row, self.spec.texts)
            self._publish(self._transcript.add(chosen), self._transcript)
            self._state = request.state_after(row)
            written.append(chosen.token)
            if self._transcript.finish_reason or not request.follows_draft(row, chosen.token):
                break
        return written

    def _drafter(self) -> Drafter:
        if not (self._speculation and all(lane.runner.forks_freely for lane in self.lanes)):
            return Drafter()
        if self._lazy_lane and self.spec.method.rival_drafts:
            cost = self._lazy_lane.runner.weight_bytes / self.lanes[0].runner.weight_bytes
            return RivalDrafter(self._lazy_lane, self.spec.model.vocabulary_size, cost)
        return NgramDrafter(self.lanes[0].tokens)

    def _draft_limit(self) -> int:
        limit = min(MAX_DRAFT, self.spec.max_tokens - len(self._transcript) - 1)
        if self.lanes[0].runner.device.type != "cpu":
            # The batch's drafts share one call of the rule, which bounds a step's operations and memory.
            share = accelerator_group_rows(self.spec.model.embedding_rows) // self.batch_size
            limit = min(limit, max(share - 1, 0))
        for lane in self.lanes:
            # A draft must not tip long RoPE over its switch before the text itself does.
            if len(lane.tokens) <= lane.runner.rope_switch:
                limit = int(min(limit, lane.runner.rope_switch - len(lane.tokens)))
        return limit
