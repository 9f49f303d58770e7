"""transformers' names get their exact replacement."""

import pytest

from counterpoint import LLM, InputError, Request
from counterpoint.habits import OTHER_NAMES

REPLACEMENTS = [
    ("max_new_tokens", 5, "max_tokens=5"),
    ("do_sample", True, "temperature=1.0"),
    ("do_sample", False, "Leave it out"),
    ("num_beams", 4, "beams=4"),
    ("guidance_scale", 1.5, 'method="cad:alpha=0.5"'),
    ("penalty_alpha", 0.6, "contrastive-search:alpha=0.6"),
]


@pytest.mark.parametrize(("name", "value", "replacement"), REPLACEMENTS)
def test_in_python(llm, name, value, replacement):
    for call in (llm.generate, llm.stream, Request):
        with pytest.raises(InputError, match=replacement):
            call("Why?", **{name: value})


def test_in_loading_and_in_the_shell(cli, kit):
    with pytest.raises(InputError, match="dtype='float16'"):
        LLM(kit.folder, torch_dtype="float16")
    for flag, replacement in [("--max-new-tokens", "--max-tokens 5"), ("--num_beams", "--beams 5")]:
        result = cli("generate", "Why?", "--model", kit.folder, flag, 5)
        assert (result.status, replacement in result.err) == (2, True)


def test_none_of_them_is_a_name_of_ours():
    assert not OTHER_NAMES & Request.__dataclass_fields__.keys()
