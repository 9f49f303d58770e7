"""Greedy and sampled decoding: one text, with the same tokens appended to every branch.

Each round feeds a draft after the last token, and keeps as much of it as the method itself then draws.
"""

from collections.abc import Sequence
from typing import Any

from counterpoint.engine.jobs.base import Steps
from counterpoint.engine.jobs.decoding import Decoding
from counterpoint.engine.lane import Lane
from counterpoint.engine.speculation import MAX_DRAFT, Drafter, NgramDrafter, RivalDrafter, break_even
from counterpoint.methods.apply import no_finite_score
from counterpoint.output.transcript import Brief, Choice
from counterpoint.runners.base import Output
from counterpoint.sampling.batch import NO_TOKEN, Draw, judge


class Generation(Decoding):
    def __init__(self, lanes: Sequence[Lane], brief: Brief) -> None:
        super().__init__(lanes, brief)
        self._prompt_lengths = [len(lane.tokens) for lane in lanes]
        self._transcript = self._new_transcript()
        self._state: Any = None
        # A second model's pass is a cost of its own, so it waits until it is needed. A second branch of
        # the main model is cheaper to carry along. On an accelerator, asking costs a synchronisation.
        main, last = lanes[0], lanes[-1]
        apart = len(lanes) == 2 and last.runner is not main.runner and main.runner.device.type == "cpu"
        self._lazy = last if apart and brief.speculation and brief.method.can_settle else None

    def _write(self) -> Steps:
        self._state = self._opening_state()
        drafter = self._drafter()
        while not self._transcript.finish_reason:
            start = len(self._transcript)
            draft = yield from drafter.propose(self._draft_limit(), break_even(self.lanes, self.load))
            for lane, prompt in zip(self.lanes, self._prompt_lengths, strict=True):
                lane.tokens[prompt + start :] = draft.tokens
            total = len(draft.tokens) + 1
            yield [lane.ask(total) for lane in self.lanes if lane is not self._lazy]
            # Each branch's outputs, from the first position that is still to be drawn.
            ahead = [draft.rival_rows if lane is self._lazy else lane.take().split() for lane in self.lanes]

            chosen: list[int] = []
            while not self._transcript.finish_reason and chosen == draft.tokens[: len(chosen)]:
                if self._lazy and not ahead[-1]:
                    ahead[-1] = self._stand_ins(ahead[0])
                    if not ahead[-1]:
                        yield [self._lazy.ask(total - len(chosen))]
                        ahead[-1] = self._lazy.take().split()
                draw = self._draw(ahead)
                yield draw
                chosen += self._accept(draw, draft.tokens[len(chosen) :])
                ahead = [rows[draw.rows :] for rows in ahead]

            for token in chosen:
                drafter.accept(token)
            self.drafted += len(draft.tokens)
            self.accepted += sum(map(int.__eq__, chosen, draft.tokens))
            for lane, prompt in zip(self.lanes, self._prompt_lengths, strict=True):
                lane.cut(prompt + len(self._transcript) - 1)
                lane.tokens.append(chosen[-1])
            # A waiting job must not hold a whole batch's logits and scores.
            del draw, ahead, draft

    def _drafter(self) -> Drafter:
        if not (self.brief.speculation and all(lane.runner.forks_freely for lane in self.lanes)):
            return Drafter()
        if self._lazy and self.brief.method.rival_drafts:
            cost = self._lazy.runner.weight_bytes / self.lanes[0].runner.weight_bytes
            return RivalDrafter(self._lazy, self.brief.vocabulary_size, cost)
        return NgramDrafter(self.lanes[0].tokens)

    def _draft_limit(self) -> int:
        limit = min(MAX_DRAFT, self.brief.max_tokens - len(self._transcript) - 1)
        for lane in self.lanes:
            # A draft must not tip long RoPE over its switch before the text itself does.
            if len(lane.tokens) <= lane.runner.rope_switch:
                limit = int(min(limit, lane.runner.rope_switch - len(lane.tokens)))
        return limit

    def _draw(self, ahead: Sequence[list[Output]]) -> Draw:
        # A rule with state must see the positions in turn.
        count = min(map(len, ahead)) if self._state is None else 1
        position = len(self._transcript)
        return Draw(
            self.brief.method,
            self.sampler,
            self.brief.vocabulary_size,
            [Output.joined(rows[:count]) for rows in ahead],
            position,
            self.lanes[0].tokens,
            self._prompt_lengths[0] + position,
            self._state,
        )

    def _stand_ins(self, main: list[Output]) -> list[Output]:
        """The main branch's next output, if the other branch cannot change the choice there."""
        if self.brief.options.trace or self.brief.options.logprobs is not None:
            return []
        verdict = judge([self._draw([main[:1], main[:1]])])
        return main[:1] if self.brief.method.settled(verdict.ruling, verdict.candidates)[0] else []

    def _accept(self, draw: Draw, guesses: list[int]) -> list[int]:
        """Writes the drawn tokens, up to the first that was not guessed."""
        if draw.error:
            raise draw.error
        for index, (token, gate) in enumerate(zip(draw.tokens, draw.gates, strict=True)):
            if token == NO_TOKEN:
                raise no_finite_score(self.brief.method)
            row, logits = draw.first_row + index, draw.outputs[0].logits[index]
            notes = self._notes(token, draw.verdict, row, logits, draw.seen_at(index), draw.position + index)
            self._publish(self._transcript.add(Choice(token, gate, *notes)), self._transcript)
            self._state = draw.verdict.state(row)
            if self._transcript.finish_reason or [token] != guesses[index : index + 1]:
                return draw.tokens[: index + 1]
        return draw.tokens
