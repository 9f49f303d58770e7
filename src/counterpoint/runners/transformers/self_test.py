"""The test that a runner passes at load: it must reproduce the logits of the model's own uncached pass."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from counterpoint.errors import first_line
from counterpoint.runners.base import Feed
from counterpoint.runners.transformers.base import TransformersRunner, input_device

# The logits of this many last tokens are compared.
COMPARED = 8


class SelfTest:
    """Two texts made of the `sample` tokens, to be fed in `chunks` of these sizes, and their right logits."""

    def __init__(self, module: PreTrainedModel, sample: Sequence[int], chunks: Sequence[int]) -> None:
        length = sum(chunks)
        tokens = [sample[index % len(sample)] for index in range(2 * length)]
        self._chunks = chunks
        self._texts = [tokens[:length], tokens[: length - 1 : -1]]
        self._expected = torch.cat([_uncached_logits(module, text)[-COMPARED:] for text in self._texts])

    def failure(self, runner: TransformersRunner) -> str | None:
        """Return how the runner fails to give the right logits, or `None` if it gives them.

        The texts are fed in turns, which also shows up state that a model keeps outside its cache.
        """
        try:
            runner.prepare_self_test()
            caches = [runner.new_cache(text) for text in self._texts]
            steps = []
            for size in self._chunks:
                feeds = []
                for cache, text in zip(caches, self._texts, strict=True):
                    cache.reserve(len(text))
                    tokens = text[cache.length : cache.length + size]
                    feeds.append(Feed(cache, tokens, logits=min(size, COMPARED)))
                steps.append([output.logits for output in runner.run(feeds)])
            found = torch.cat([torch.cat(text)[-COMPARED:] for text in zip(*steps, strict=True)])
            for cache in caches:
                cache.release()
        except Exception as error:
            return f"it raised {type(error).__name__}: {first_line(error)}"
        error_share = _relative_error(found, self._expected)
        if not error_share <= (1e-3 if is_exact(runner.module) else 0.1):
            return f"its logits were off by {error_share:.1%}"
        runner.finish_self_test()
        return None


def is_exact(module: PreTrainedModel) -> bool:
    """Return whether the model computes in float32, with weights that are not rounded."""
    return module.dtype == torch.float32 and not getattr(module, "is_quantized", False)


def _uncached_logits(module: PreTrainedModel, text: list[int]) -> Tensor:
    ids = torch.tensor([text], device=input_device(module))
    decoder = {"decoder_input_ids": ids} if module.config.is_encoder_decoder else {}
    logits: Tensor = module(input_ids=ids, **decoder, use_cache=False, return_dict=True).logits[0]
    return logits


def _relative_error(found: Tensor, expected: Tensor) -> float:
    # Some heads set unused rows to the lowest float, which would swamp the norm.
    found, expected = (logits.float().log_softmax(-1).clamp_min(-100) for logits in (found, expected))
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    return float((found - expected).norm() / spread.clamp_min(1e-6))
