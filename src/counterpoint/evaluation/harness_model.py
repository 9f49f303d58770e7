"""A model class for lm-evaluation-harness, which runs its tasks under any method."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from counterpoint.batch.progress import with_progress
from counterpoint.completion import Score
from counterpoint.errors import GenerationError, InputError, needing_extra, warn
from counterpoint.evaluation.windows import DEFAULT_WINDOW, rolling_windows
from counterpoint.llm import LLM
from counterpoint.methods import Method, parse_method
from counterpoint.options import DecodingOptions
from counterpoint.planning.planner import needs_context, outline_branches
from counterpoint.request import Query, Request, TokenQuery

with needing_extra("eval", "lm-evaluation-harness"):
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs

Pair = tuple[tuple[str, str], list[int], list[int]]


class CounterpointLM(TemplateLM):  # type: ignore[misc]
    def __init__(
        self,
        llm: LLM,
        method: str | Method = "plain",
        *,
        context_between: Sequence[tuple[str, str]] = (),
        mask_floor: float | None = None,
        **options: Any,
    ) -> None:
        """A context method needs `context_between` to find the context in a task's prompt.

        `options` are decoding options, and win over a task's own.
        """
        super().__init__()
        self._llm, self._method, self._mask_floor = llm, parse_method(method), mask_floor
        self._template_arguments = {"enable_thinking": False} | options.pop("chat_template_kwargs", {})
        self._options = options
        self._delimiters = context_between if needs_context(outline_branches(self._method)) else None
        if self._delimiters is not None and not self._delimiters:
            raise InputError(
                f"{self._method.name} needs to know which part of a task's prompt is the context. Name the "
                "text around it with --context-between (context_between in Python)."
            )
        self.max_length = llm.prepare(self._method) or DEFAULT_WINDOW
        self.tokenizer: Any = llm.tokenizer
        self.backend = "seq2seq" if llm.has_encoder else "causal"

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else int(self.tokenizer.bos_token_id)

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False))

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if not self.tokenizer.chat_template:
            raise InputError(f"{self.tokenizer.name_or_path} has no chat template. Leave out --chat.")
        ending = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        return str(
            self.tokenizer.apply_chat_template(
                chat_history, tokenize=False, **ending | self._template_arguments
            )
        )

    def _loglikelihood_tokens(self, requests: list[Pair], **_: Any) -> list[tuple[float, bool]]:
        queries: list[Query | TokenQuery] = []
        cut = 0
        for (context, continuation), prompt, tokens in requests:
            if self._delimiters:
                queries.append(Query(self._request(context), [continuation]))
            else:
                room = self.max_length if self._llm.has_encoder else max(self.max_length + 1 - len(tokens), 1)
                cut += len(prompt) > room
                queries.append(TokenQuery(prompt[-room:], tokens))
        if cut:
            warn(f"{cut} prompts lost their start to fit the window, as they do under lm-eval's own classes.")
        return [(score.logprob, score.greedy) for score in self._scores(queries)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [rolling_windows(self.tok_encode(request.args[0]), self.max_length) for request in requests]
        scores = iter(self._scores([window for own in windows for window in own]))
        return [sum(score.logprob for score in islice(scores, len(own))) for own in windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        asks = [self._request(request.args[0], **self._decoding(request.args[1])) for request in requests]
        texts = []
        for completion in with_progress(
            self._llm.generate_each(asks, method=self._method), "writing", len(asks)
        ):
            if completion.error:
                raise GenerationError(f"A request of the task failed: {completion.error}")
            texts.append(completion.text)
        return texts

    def _decoding(self, given: dict[str, Any]) -> dict[str, Any]:
        options = dict(normalize_gen_kwargs(given))
        options |= {
            "max_tokens": options.pop("max_gen_toks"),
            "stop": list(filter(None, options.pop("until"))),
        }
        if options.pop("do_sample"):
            options.setdefault("temperature", 1.0)
        options["beams"] = options.pop("num_beams", None)
        if unknown := sorted(options.keys() - DecodingOptions.model_fields.keys()):
            raise InputError(
                f"The task sets {unknown[0]}, which Counterpoint does not have. Remove it there."
            )
        return options | self._options

    def _request(self, prompt: str, **options: Any) -> Request:
        # A chat template has written the BOS that a verbatim prompt would get again.
        if self.tokenizer.bos_token and self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]:
            prompt = prompt.removeprefix(self.tokenizer.bos_token)
        return Request(prompt=prompt, context_between=self._delimiters, **options)

    def _scores(self, queries: Sequence[Query | TokenQuery]) -> Iterable[Score]:
        results = self._llm.score_each(queries, method=self._method, mask_floor=self._mask_floor)
        for result in with_progress(results, "scoring", len(queries)):
            if isinstance(result, Exception):
                raise result
            yield result[0]
