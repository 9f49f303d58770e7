"""A language model made ready for the engine."""

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from counterpoint.models.info import ModelInfo, Origin
from counterpoint.models.matrices import matrix_digests
from counterpoint.runners.transformers.int8 import Int8Linear, check_int8
from counterpoint.runners.transformers.linear import Linear, Quantization, best_layout, relayout
from counterpoint.runners.transformers.packed import FusedRunner, PackedRunner
from counterpoint.runners.transformers.selection import RunnerName, choose_runner


class Model(ModelInfo):
    def __init__(
        self,
        module: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        origin: Origin | None,
        runner: RunnerName,
        quantization: Quantization | None,
        compact_weights: bool = True,
        max_model_len: int | None = None,
    ) -> None:
        """`origin` is `None` for a model that the user loaded, whose weights must stay as they are."""
        super().__init__(module, tokenizer, origin, max_model_len)
        wrapped = self.quantised or self.serves_adapter
        plain_weights = origin is not None and not wrapped
        self.runner = choose_runner(module, runner, self.sample, plain_weights=plain_weights)
        self.digests = None if wrapped else matrix_digests(module)
        layout = best_layout(module, compact=compact_weights)
        if quantization:
            check_int8(module, self.name, plain_weights and isinstance(self.runner, PackedRunner))
            layout = Int8Linear
            self.runner.reason += "; the weights are rounded to int8"
        if isinstance(self.runner, FusedRunner):
            self.runner.decoder.fuse(layout)
        elif isinstance(self.runner, PackedRunner) and plain_weights and layout is not Linear:
            relayout(module, layout)
