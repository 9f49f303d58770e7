"""Decoding for a method that runs each candidate before it chooses one."""

from dataclasses import replace

import torch

from counterpoint.engine.jobs.base import Steps
from counterpoint.engine.jobs.text import TextJob
from counterpoint.methods.base import Lookahead
from counterpoint.runners.base import Output
from counterpoint.sampling.sampler import penalise
from counterpoint.transfers import Readout, upload


class SearchJob(TextJob):
    """Contrastive search: runs the best few tokens, and lets the method rank their hidden states."""

    def _write(self) -> Steps:
        method, (lane,) = self.spec.method, self.lanes
        assert isinstance(method, Lookahead)
        transcript = self._new_transcript()
        yield [lane.ask(hidden=len(lane.tokens))]
        output = lane.take()
        assert output.hidden is not None
        history = output.hidden.float()  # [positions, hidden size]

        while not transcript.finish_reason:
            verdict = yield from self._apply_rule([output], [lane.tokens], [None])
            positions = self._positions(output, [lane.tokens])
            scores = penalise(verdict.scores, positions)
            choices, best = yield from self._best(verdict, positions, scores, method.width)
            trials = [self._fork([lane], [choices.token(0, place)], [lane])[0] for place in range(len(best))]
            yield [trial.ask(hidden=1) for trial in trials]
            outputs = [trial.take() for trial in trials]
            hidden = Output.joined(outputs).hidden
            assert hidden is not None
            probabilities = upload([score for score, _, _ in best], hidden.device).exp()
            ranking = Readout({"winner": method.rank(probabilities, hidden.float(), history).argmax()})
            yield ranking

            winner = ranking.values["winner"]
            choice = choices.chosen(0, self.spec.texts, winner)
            if choice.trace:
                # The choice is not a distribution: either all of it moved, or none.
                effect = float(choice.token != choice.trace.plain_token_id)
                choice = replace(choice, trace=replace(choice.trace, effect=effect))
            self._publish(transcript.add(choice), transcript)
            self.drop([lane, *trials[:winner], *trials[winner + 1 :]])
            lane, output = trials[winner], outputs[winner]
            lane.origin = None
            history = torch.cat([history, hidden[winner : winner + 1].float()])
