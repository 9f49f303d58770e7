"""Decoding for a method that runs each candidate before it chooses one."""

from dataclasses import replace

from torch import Tensor

from counterpoint.engine.jobs.base import Steps
from counterpoint.engine.jobs.text import TextJob
from counterpoint.methods.base import Lookahead
from counterpoint.runners.base import Output
from counterpoint.sampling.ranking import RankRequest


class SearchJob(TextJob):
    """Contrastive search: runs the best few tokens, and lets the method rank their hidden states."""

    def _write(self) -> Steps:
        method, (lane,) = self.spec.method, self.lanes
        assert isinstance(method, Lookahead)
        transcript = self._new_transcript()
        yield [lane.ask(hidden=len(lane.tokens))]
        output = lane.take()
        history = [_hidden(output)]

        while not transcript.finish_reason:
            request = self._ask_for_best(method.width, [replace(output, hidden=None)], lane.tokens, None)
            yield request
            best = request.best()
            trials = [self._fork([lane], [token], [lane])[0] for token in best]
            yield [trial.ask(hidden=1) for trial in trials]
            outputs = [trial.take() for trial in trials]
            ranking = RankRequest(method, list(best.values()), list(map(_hidden, outputs)), history)
            yield ranking

            winner = ranking.winner()
            choice = request.chosen_at(0, self.spec.texts, winner)
            if choice.trace:
                # The choice is not a distribution: either all of it moved, or none.
                effect = float(choice.token != choice.trace.plain_token_id)
                choice = replace(choice, trace=replace(choice.trace, effect=effect))
            self._publish(transcript.add(choice), transcript)
            self.drop([lane, *trials[:winner], *trials[winner + 1 :]])
            lane, output = trials[winner], outputs[winner]
            lane.origin = None
            history = [*ranking.history, _hidden(output)]


def _hidden(output: Output) -> Tensor:
    assert output.hidden is not None
    return output.hidden
