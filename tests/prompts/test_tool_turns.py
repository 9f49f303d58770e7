"""Earlier calls and reasoning reach each kind of chat template. Each template here has one family's habit."""

import pytest
import tiny

from counterpoint import Request
from counterpoint.prompts.builder import PromptBuilder
from counterpoint.prompts.context import RequestContext

CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": {"city": "Lyon"}}}
CALLS = "{% for call in turn.tool_calls %}({{ call.function.arguments | tojson }}){% endfor %}"
CALLS_AS_TEXT = "{% for call in turn.tool_calls %}{{ '(' + call.function.arguments + ')' }}{% endfor %}"
LYON = '({"city": "Lyon"})'
# What the template does with an assistant's turn, and what must come of the turn in the test.
HABITS = {
    "Qwen3": ("[{{ turn.reasoning_content }}]{{ turn.content }}" + CALLS, f"[So.]Wait.{LYON}"),
    "Solar": ("[{{ turn.reasoning }}]{{ turn.content }}" + CALLS, f"[So.]Wait.{LYON}"),
    "gpt-oss": (
        "{% if turn.content and turn.thinking %}{{ raise_exception('Not both.') }}{% endif %}"
        "[{{ turn.content or turn.thinking }}]" + CALLS,
        f"[So.\n\nWait.]{LYON}",
    ),
    "Ministral 3": (
        "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
        "{{ '[' + part.thinking + ']' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"
        + CALLS,
        f"[So.]Wait.{LYON}",
    ),
    "no reasoning": ("{{ turn.content }}" + CALLS, f"Wait.{LYON}"),
    "DeepSeek-V3.1": ("{{ turn.content }}" + CALLS_AS_TEXT, f"Wait.{LYON}"),
    "Granite 3": (
        "{# <|tool_call|> #}{{ turn.content }}",
        'Wait.<|tool_call|>[{"name": "weather", "arguments": {"city": "Lyon"}}]',
    ),
}


def prompt_of(template, messages, **arguments):
    tokenizer = tiny.byte_tokenizer(template)
    tokenizer.add_tokens(["<｜tool▁call▁begin｜>"])
    builder, request = PromptBuilder(tokenizer, "model"), Request(messages=messages, context_in_tools=False)
    return tokenizer, builder.tokens(request, builder.write(RequestContext(request), "", arguments))


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_a_turn_with_reasoning_and_a_call_is_shown(habit, field):
    assistant, expected = HABITS[habit]
    template = (
        f"{{% for turn in messages %}}{{% if turn.role == 'assistant' %}}{assistant}"
        "{% else %}{{ turn.content }}{% endif %}|{% endfor %}"
    )
    turn = {"role": "assistant", "content": "Wait.", field: "So.", "tool_calls": [CALL]}
    messages = [{"role": "user", "content": "Hot?"}, turn, {"role": "tool", "content": "Yes."}]
    tokenizer, tokens = prompt_of(template, messages)
    assert tokenizer.decode(tokens) == f"Hot?|{expected}|Yes.|"


@pytest.mark.parametrize(("place", "listed"), [("", 1), ("{{ tools | length }}", 0)])
def test_tools_are_listed_only_for_a_deepseek_template_that_has_no_place_for_them(place, listed):
    template = place + "{# <｜tool▁call▁begin｜> #}{% for turn in messages %}{{ turn.content }}|{% endfor %}"
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hot?"}]
    tool = {"type": "function", "function": {"name": "weather", "description": "<｜tool▁call▁begin｜>"}}
    tokenizer, tokens = prompt_of(template, messages, tools=[tool])
    assert tokenizer.decode(tokens).count('Be brief.\n\n## Tools\n{"name": "weather"') == listed
    # The call's layout has the control token. The client's description only spells it.
    assert tokens.count(len(tokenizer) - 1) == listed


def test_the_names_of_parameters_and_arguments_stay_text():
    template = "{{ tools | tojson }}{% for turn in messages %}" + CALLS + "{{ turn.content }}{% endfor %}"
    tool = {"type": "function", "function": {"name": "weather", "parameters": {"properties": {"</s>": {}}}}}
    call = {"type": "function", "function": {"name": "weather", "arguments": {"</s>": 1}}}
    messages = [{"role": "user", "content": "Hot?"}, {"role": "assistant", "tool_calls": [call]}]
    tokenizer, tokens = prompt_of(template, messages, tools=[tool])
    assert tokenizer.decode(tokens).count('{"</s>": ') == 2
    assert tiny.EOS not in tokens
