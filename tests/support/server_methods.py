"""Methods that let a test steer a server process."""

import time
from dataclasses import dataclass

from counterpoint.methods import Method, Ruling


@dataclass(frozen=True)
class Say(Method):
    """Prefers the given token ids in turn, and after them the last one."""

    name = "say"
    tokens: str = "1"

    def initial_state(self, prompt_logprobs):
        return 0

    def rule(self, step):
        tokens, scores = self.tokens.split(), step.logprobs[0].clone()
        for row, position in enumerate(step.states):
            scores[row, int(tokens[min(position, len(tokens) - 1)])] = 100
        return Ruling(scores, states=[position + 1 for position in step.states])


@dataclass(frozen=True)
class Slow(Method):
    name = "slow"

    def rule(self, step):
        time.sleep(0.02 * len(step.allowed))
        return Ruling(step.logprobs[0])


@dataclass(frozen=True)
class Fail(Method):
    name = "fail"
    message: str = "no"
    fatal: bool = False

    def rule(self, step):
        raise (SystemExit if self.fatal else RuntimeError)(self.message)
