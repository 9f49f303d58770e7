"""Beam search over a method's summed scores. It ranks and stops as transformers does by default."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from counterpoint.engine.jobs.base import Need, Steps
from counterpoint.engine.jobs.text import TextJob
from counterpoint.engine.lane import Lane
from counterpoint.output.transcript import Transcript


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
        # Enough candidates that `width` remain when every beam offers every stop token.
        count = width * max(2, 1 + len(self.sampler.stop_tokens))
        requests = [
            self._ask_for_best(count, [lane.take() for lane in beam.lanes], beam.lanes[0].tokens, beam.state)
            for beam in beams
        ]
        yield requests
        candidates = [
            (beam.total + score, beam, request, alternative)
            for beam, request in zip(beams, requests, strict=True)
            for alternative, score in enumerate(request.best().values())
        ]
        candidates.sort(key=lambda candidate: -candidate[0])

        successors: list[Beam] = []
        for rank, (total, parent, request, alternative) in enumerate(candidates[:count]):
            if len(successors) == width:
                break
            transcript = parent.transcript.fork()
            chosen = request.chosen_at(0, self.spec.texts, alternative)
            transcript.add(chosen)
            if not transcript.finish_reason:
                lanes = self._fork(parent.lanes, [chosen.token], self.lanes)
                successors.append(Beam(lanes, transcript, request.state_after(0), total))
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
