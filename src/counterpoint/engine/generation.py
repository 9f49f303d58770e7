"""Greedy and sampled decoding: one text, with the same token appended to every branch."""

from counterpoint.engine.decoding import Decoding
from counterpoint.engine.job import Steps


class Generation(Decoding):
    def steps(self) -> Steps:
        transcript = self._new_transcript()
        state = self.brief.method.initial_state(None)
        while not transcript.finish_reason:
            yield [lane.ask() for lane in self.lanes]
            outputs = [lane.take() for lane in self.lanes]
            position, logits, seen = len(transcript), outputs[0].logits[0], self.lanes[0].tokens
            verdict = self._judge(outputs, [position], [state])
            token = self.sampler.draw(self._scores(verdict, 0, logits, seen), position)
            self._publish(transcript.add(self._choice(token, verdict, 0, logits, seen, position)), transcript)
            state = verdict.state(0)
            for lane in self.lanes:
                lane.tokens.append(token)
