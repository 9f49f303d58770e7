import pytest

from counterpoint import InputError
from counterpoint.cli.reading import read_pairs
from counterpoint.redaction import without_secrets


def test_secrets_are_hidden_at_any_depth():
    given = {
        "hf_token": "hush",
        "extra": [{"AWS_SECRET_ACCESS_KEY": "hush", "api-key": ["hush"]}],
        "endpoint": "https://ann:hu@sh@localhost/v1?x=1&access_token=hush",
    }
    assert without_secrets(given) == {
        "hf_token": "***",
        "extra": [{"AWS_SECRET_ACCESS_KEY": "***", "api-key": "***"}],
        "endpoint": "https://***@localhost/v1?x=1&access_token=***",
    }


def test_other_settings_stay():
    given = {"tokenizer": "a/b@main", "max_num_batched_tokens": 8, "eos_token": "</s>", "hf_token": True}
    assert without_secrets(given) == given


@pytest.mark.parametrize(
    "pairs", [["hf_token:hush"], ["hf_token hush=="], ["hf_token=hush"] * 2, ['extra={"key": "hush"']]
)
def test_a_mistyped_engine_argument_is_not_repeated(pairs):
    with pytest.raises(InputError, match="--engine-arg") as refusal:
        read_pairs("--engine-arg", pairs)
    assert "hush" not in str(refusal.value)
