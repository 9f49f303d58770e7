"""A model class for lm-evaluation-harness, which runs its tasks under any method."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch

from counterpoint.batch.identity import digest
from counterpoint.batch.progress import with_progress
from counterpoint.completion import Completion, Score
from counterpoint.errors import GenerationError, InputError, needing_extra, warn
from counterpoint.evaluation.windows import DEFAULT_WINDOW, rolling_windows
from counterpoint.llm import LLM
from counterpoint.methods import Method, parse_method
from counterpoint.options import DecodingOptions
from counterpoint.planning.checks import needs_context, outline_branches
from counterpoint.prompts.context import RequestContext
from counterpoint.prompts.encoder import TextEncoder
from counterpoint.prompts.reasoning_formats import THINK_TAGS, ReasoningFormat, reasoning_format
from counterpoint.request import Query, Request, TokenPrompt, TokenQuery

with needing_extra("eval", "lm-evaluation-harness"):
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

Pair = tuple[tuple[str, str], list[int], list[int]]
"""A prompt and a continuation as lm-eval gives them: both texts, and then the tokens of each."""
# A cut prompt that is tokenised again may gain a BOS, and split otherwise at each end.
SPARE_TOKENS = 4


class CounterpointLM(TemplateLM):  # type: ignore[misc]
    """An lm-eval model that answers with `llm` under `method`. Pass it to `lm_eval.simple_evaluate`.

    A context method needs `context_between`, the pairs of delimiters around the context in a task's prompt.
    `mask_floor` is that of `LLM.score`. `options` are decoding options, and win over a task's settings.
    """

    def __init__(
        self,
        llm: LLM,
        method: str | Method = "plain",
        *,
        context_between: Sequence[tuple[str, str]] = (),
        mask_floor: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._llm, self._method, self._mask_floor = llm, parse_method(method), mask_floor
        self._template_arguments = {"enable_thinking": False} | options.pop("chat_template_kwargs", {})
        self._options = options
        self._reasoning = reasoning_format(llm.tokenizer) or THINK_TAGS
        self._delimiters = context_between if needs_context(outline_branches(self._method)) else None
        if self._delimiters is not None and not self._delimiters:
            raise InputError(
                f"{self._method.name} needs to know which part of a task's prompt is the context. Name the "
                "text around it with --context-between (context_between in Python)."
            )
        self.max_length = llm.prepare(self._method) or DEFAULT_WINDOW
        self.tokenizer: Any = llm.tokenizer
        self._encoder = TextEncoder(self.tokenizer, has_encoder=llm.info.has_encoder)
        self.backend = "seq2seq" if llm.info.has_encoder else "causal"

    @property
    def eot_token_id(self) -> int:
        """The token that ends a text."""
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        """The token that stands for an empty prompt."""
        return self.eot_token_id if self.tokenizer.bos_token_id is None else int(self.tokenizer.bos_token_id)

    @property
    def tokenizer_name(self) -> str:
        """The name under which lm-eval caches prompts that went through the chat template."""
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Tokenise a text. By default it gets a BOS unless it starts with one."""
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self._encoder.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Return the prompt for a conversation. Thinking is off unless `chat_template_kwargs` sets it."""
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
            room = self._room(len(tokens) - 1)
            cut += len(prompt) > room
            if not self._delimiters:
                queries.append(TokenQuery(prompt[-room:], tokens))
            elif len(prompt) > room:
                request = self._cut(self._request(context), max(room - SPARE_TOKENS, 1))
                queries.append(Query(request, [continuation]))
            else:
                queries.append(Query(self._request(context), [continuation]))
        _warn_of_cut_prompts(cut)
        return [(score.logprob, score.greedy) for score in self._scores(queries)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """Return the log-probability of each whole text, scored in as many windows as it needs."""
        texts = [rolling_windows(self.tok_encode(request.args[0]), self.max_length) for request in requests]
        scores = iter(self._scores(list(chain.from_iterable(texts))))
        totals = []
        for windows in texts:
            totals.append(sum(score.logprob for score in islice(scores, len(windows))))
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Return the answer to each request, up to its first stop string and without any reasoning."""
        planned = self._generation_requests([request.args for request in requests])
        completions = self._generate(planned)
        # Stop strings are meant for the answer, so a model that met one while reasoning starts again.
        interrupted = [
            index
            for index, (request, completion) in enumerate(zip(planned, completions, strict=True))
            if _reasons(request, completion, self._reasoning) and self._met_stop_string(completion)
        ]
        rewritten = self._generate([replace(planned[index], stop=None) for index in interrupted])
        for index, completion in zip(interrupted, rewritten, strict=True):
            completions[index] = completion

        answers, unfinished = [], 0
        last_mark = self._reasoning.answer_start or self._reasoning.end
        for request, completion in zip(planned, completions, strict=True):
            if not _reasons(request, completion, self._reasoning):
                answers.append(completion.text)
            elif last_mark in completion.text:
                answers.append(postprocess_generated_text(completion.text, request.stop, last_mark))
            else:
                answers.append("")
                unfinished += 1
        if unfinished:
            warn(f"{unfinished} answers are empty, as the model was still reasoning. Raise max_tokens.")
        return answers

    def _generation_requests(self, arguments: Sequence[tuple[str, dict[str, Any]]]) -> list[Request]:
        # Without a seed of ours, the draws follow the one that lm-eval gives torch.
        seed = self._options.get("seed")
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        repeats: Counter[str] = Counter()
        requests, cut = [], 0
        for prompt, settings in arguments:
            options = self._decoding(settings)
            # One seed for all would give every repeat of a prompt the same sample.
            options["seed"] = int(digest([seed, prompt, repeats[prompt]]), 16)
            repeats[prompt] += 1
            if options["max_tokens"] >= self.max_length and not self._llm.info.has_encoder:
                raise InputError(
                    f"An answer may take {options['max_tokens']} tokens, and the window holds "
                    f"{self.max_length} with the prompt. Set max_tokens lower."
                )
            request = self._request(prompt, **options)
            room = self._room(options["max_tokens"])
            if len(self.tok_encode(prompt)) > room:
                request = self._cut(request, room)
                cut += 1
            requests.append(request)
        _warn_of_cut_prompts(cut)
        return requests

    def _generate(self, requests: Sequence[Request]) -> list[Completion]:
        if not requests:
            return []
        completions = []
        results = self._llm.generate_each(requests, method=self._method)
        for completion in with_progress(results, "writing", len(requests)):
            if completion.error:
                raise GenerationError(f"A request of the task failed: {completion.error}")
            completions.append(completion)
        return completions

    def _met_stop_string(self, completion: Completion) -> bool:
        return completion.finish_reason == "stop" and completion.token_ids[-1] != self.eot_token_id

    def _room(self, answer_tokens: int) -> int:
        """How many tokens a prompt may have."""
        return self.max_length if self._llm.info.has_encoder else max(self.max_length - answer_tokens, 1)

    def _cut(self, request: Request, room: int) -> Request:
        """The request with only the last `room` tokens of its prompt, with and without the context."""

        def ending(text: str | None) -> TokenPrompt:
            tokens = self.tok_encode(text or "")[-room:]
            prompt = TokenPrompt(self.tokenizer.decode(tokens))
            prompt.tokens = tokens
            return prompt

        context = RequestContext(request)
        contrast = ending(context.without().prompt) if context.has_context else None
        return replace(request, prompt=ending(request.prompt), contrast_prompt=contrast, context_between=None)

    def _decoding(self, given: dict[str, Any]) -> dict[str, Any]:
        """Our decoding options for a task's `generation_kwargs`."""
        options = dict(normalize_gen_kwargs(given))
        options |= {
            "max_tokens": options.pop("max_gen_toks"),
            "stop": list(filter(None, options.pop("until"))),
        }
        if options.pop("do_sample"):
            options.setdefault("temperature", 1.0)
        options["beams"] = options.pop("num_beams", None)
        unknown = sorted(options.keys() - DecodingOptions.model_fields.keys())
        if unknown:
            raise InputError(
                f"The task sets {unknown[0]}, which Counterpoint does not have. Remove it there."
            )
        return options | {name: value for name, value in self._options.items() if value is not None}

    def _request(self, prompt: str, **options: Any) -> Request:
        return Request(prompt=prompt, context_between=self._delimiters, **options)

    def _scores(self, queries: Sequence[Query | TokenQuery]) -> Iterable[Score]:
        results = self._llm.score_each(queries, method=self._method, mask_floor=self._mask_floor)
        for result in with_progress(results, "scoring", len(queries)):
            if isinstance(result, Exception):
                raise result
            yield result[0]


def _reasons(request: Request, completion: Completion, marks: ReasoningFormat) -> bool:
    """Whether the completion's text holds reasoning, which either the prompt or the model began."""
    if completion.reasoning is not None:
        return False
    prompted = marks.phase_after(str(request.prompt)) == "thinking"
    text = completion.text
    return prompted or text.lstrip().startswith(marks.start) or marks.answer_offset(text) > 0


def _warn_of_cut_prompts(count: int) -> None:
    if count:
        warn(f"{count} prompts lost their start to fit the window, as they do under lm-eval's own classes.")
