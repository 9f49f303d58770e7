"""Decoding for a method that runs each candidate before it chooses one."""

from dataclasses import replace

import torch

from counterpoint.engine.jobs.base import Steps
from counterpoint.engine.jobs.text import TextJob
from counterpoint.methods.base import Lookahead
from counterpoint.runners.base import Output
from counterpoint.sampling.trace import ScoredPosition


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
            verdict = self._apply_rule([output], [lane.tokens], [None])
            scored = ScoredPosition(verdict, 0, output.logits[0], lane.tokens, len(transcript))
            best = self._penalised_scores(scored).topk(min(method.width, int(verdict.candidates.sum())))
            tokens = best.indices.tolist()
            trials = [self._fork([lane], [token], [lane])[0] for token in tokens]
            yield [trial.ask(hidden=1) for trial in trials]
            outputs = [trial.take() for trial in trials]
            hidden = Output.joined(outputs).hidden
            assert hidden is not None
            winner = int(method.rank(best.values.exp(), hidden.float(), history).argmax())

            choice = self._record(tokens[winner], scored)
            if choice.trace:
                # The choice is not a distribution: either all of it moved, or none.
                effect = float(choice.token != choice.trace.plain_token_id)
                choice = replace(choice, trace=replace(choice.trace, effect=effect))
            self._publish(transcript.add(choice), transcript)
            self.drop([lane, *trials[:winner], *trials[winner + 1 :]])
            lane, output = trials[winner], outputs[winner]
            lane.origin = None
            history = torch.cat([history, hidden[winner : winner + 1].float()])
