"""Beam search over a method's summed scores. It ranks and stops as transformers does by default."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from counterpoint.engine.jobs.base import Need, Steps
from counterpoint.engine.jobs.text import TextJob
from counterpoint.engine.lane import Lane
from counterpoint.output.transcript import Transcript
from counterpoint.runners.base import Output
from counterpoint.sampling.sampler import penalise
from counterpoint.transfers import upload


@dataclass(frozen=True)
class Beam:
    """One unfinished text, with the method's state and its summed score."""

    lanes: list[Lane]
    transcript: Transcript
    state: Any
    total: float


class BeamSearchJob(TextJob):
    """Keeps the best few texts at each step, and publishes the best finished one as a single piece."""

    def _write(self) -> Steps:
        beams = [Beam(self.lanes, self._new_transcript(), self._opening_state(), 0.0)]
        finished: list[tuple[float, Transcript]] = []  # best first
        while beams and self._can_improve(beams[0], finished):
            yield [lane.ask() for beam in beams for lane in beam.lanes]
            successors = yield from self._extend(beams, finished)
            # The prompt's lanes stay, so that beams can share them again after a preemption.
            self.drop(lane for beam in beams if beam.lanes is not self.lanes for lane in beam.lanes)
            beams = successors
        best = finished[0][1]
        self._publish(best.whole(), best)

    def _extend(
        self, beams: list[Beam], finished: list[tuple[float, Transcript]]
    ) -> Generator[Need, None, list[Beam]]:
        """The best continuations that go on. Those that end join `finished`."""
        width = self.spec.options.beams
        by_beam = [[lane.take() for lane in beam.lanes] for beam in beams]
        outputs = [Output.joined(rows) for rows in zip(*by_beam, strict=True)]
        texts = [beam.lanes[0].tokens for beam in beams]
        verdict = yield from self._apply_rule(outputs, texts, [beam.state for beam in beams])
        positions = self._positions(outputs[0], texts)
        scores = penalise(verdict.scores, positions)  # [beams, vocabulary]
        totals = scores + upload([[beam.total] for beam in beams], scores.device)
        # Enough candidates that `width` remain when every beam offers every stop token.
        count = width * max(2, 1 + len(self.sampler.stop_tokens))
        choices, best = yield from self._best(verdict, positions, totals, count)

        successors: list[Beam] = []
        for rank, (total, row, alternative) in enumerate(best):
            if len(successors) == width:
                break
            parent = beams[row]
            transcript = parent.transcript.fork()
            chosen = choices.chosen(row, self.spec.texts, alternative)
            transcript.add(chosen)
            if not transcript.finish_reason:
                lanes = self._fork(parent.lanes, [chosen.token], self.lanes)
                successors.append(Beam(lanes, transcript, verdict.state(row), total))
            elif rank < width:
                finished.append((self._ranking_score(total, transcript), transcript))
        finished.sort(key=lambda entry: -entry[0])
        del finished[width:]
        return successors

    def _ranking_score(self, total: float, transcript: Transcript) -> float:
        return float(total / len(transcript) ** self.spec.options.length_penalty)

    def _can_improve(self, best: Beam, finished: list[tuple[float, Transcript]]) -> bool:
        full = len(finished) == self.spec.options.beams
        return not full or self._ranking_score(best.total, best.transcript) > finished[-1][0]
