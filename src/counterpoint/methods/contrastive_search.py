"""Contrastive search: a penalty on candidates whose hidden state resembles an earlier token's."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import normalize

from counterpoint.methods.base import Lookahead, Ruling, Step, option


@dataclass(frozen=True, kw_only=True)
class ContrastiveSearch(Lookahead):
    """Avoids tokens whose hidden state repeats an earlier one's (Su et al. 2022). Unrelated to `cd`."""

    name = "contrastive-search"

    candidates: int = option(4, "How many of the likeliest tokens are tried.", ge=1, le=256)
    alpha: float = option(0.6, "The weight of the penalty for similarity.", ge=0, le=1)

    @property
    def width(self) -> int:
        """How many candidates are run at each step."""
        return self.candidates

    def rule(self, step: Step) -> Ruling:
        """Return the model's log-probabilities, from which the candidates are taken."""
        return Ruling(step.logprobs[0], weight=self.alpha)

    def rank(self, probabilities: Tensor, candidates: Tensor, history: Tensor) -> Tensor:
        """Trade each candidate's probability against its highest cosine with an earlier hidden state."""
        similarity = normalize(candidates, dim=-1) @ normalize(history, dim=-1).mT  # [texts, k, positions]
        return (1 - self.alpha) * probabilities - self.alpha * similarity.amax(-1)
