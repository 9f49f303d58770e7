"""Decoding for a method that runs each candidate before it chooses one."""

import dataclasses

import torch

from counterpoint.engine.jobs.base import Steps
from counterpoint.engine.jobs.decoding import Decoding
from counterpoint.methods.base import Lookahead
from counterpoint.runners.base import Output


class LookaheadSearch(Decoding):
    def _write(self) -> Steps:
        method, (lane,) = self.brief.method, self.lanes
        assert isinstance(method, Lookahead)
        transcript = self._new_transcript()
        yield [lane.ask(hidden=len(lane.tokens))]
        output = lane.take()
        assert output.hidden is not None
        history = output.hidden.float()  # [positions, hidden size]

        while not transcript.finish_reason:
            position, logits = len(transcript), output.logits[0]
            verdict = self._judge([output], [lane.tokens], [None])
            scores = self._scores(verdict, 0, logits, lane.tokens)
            best = scores.topk(min(method.width, int(verdict.candidates.sum())))
            tokens = best.indices.tolist()
            trials = [self._fork([lane], [token], [lane])[0] for token in tokens]
            yield [trial.ask(hidden=1) for trial in trials]
            outputs = [trial.take() for trial in trials]
            hidden = Output.joined(outputs).hidden
            assert hidden is not None
            winner = int(method.rank(best.values.exp(), hidden.float(), history).argmax())

            choice = self._choice(tokens[winner], verdict, 0, logits, lane.tokens, position)
            if choice.trace:
                # The choice is not a distribution: either all of it moved, or none.
                effect = float(choice.token != choice.trace.plain_token_id)
                choice = dataclasses.replace(choice, trace=dataclasses.replace(choice.trace, effect=effect))
            self._publish(transcript.add(choice), transcript)
            self._drop([lane, *trials[:winner], *trials[winner + 1 :]])
            lane, output = trials[winner], outputs[winner]
            lane.origin = None
            history = torch.cat([history, hidden[winner : winner + 1].float()])
