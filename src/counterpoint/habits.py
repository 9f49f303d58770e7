"""The names that transformers and other libraries use, and what to write here in their place."""

import re
from contextlib import suppress

# Options that differ only in name.
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "num_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_beams": "beams",
    "stop_strings": "stop",
    "stop_sequences": "stop",
    "repeat_penalty": "repetition_penalty",
    "truncation": "truncate",
    "torch_dtype": "dtype",
    "max_seq_len": "max_model_len",
    "n_ctx": "max_model_len",
    "num_ctx": "max_model_len",
    "negative_prompt": "contrast_prompt",
}
_NO_SUCH = "Leave it out: there is no such option here."
_ADVICE = {
    "max_length": "Write max_tokens, which counts only the new tokens.",
    "min_length": "Write min_tokens, which counts only the new tokens.",
    "documents": "Give them as the context.",
    "negative_prompt_ids": "Write prompt= and contrast_prompt=, both as text.",
    "input_ids": "Write prompt= with the text.",
    "eos_token_id": "Write stop_token_ids= with a list of ids. The model's own EOS always stops it.",
    "bad_words_ids": "Write logit_bias={ID: -100} to ban a token.",
    "suppress_tokens": "Write logit_bias={ID: -100} to ban a token.",
    "sequence_bias": "Write logit_bias={ID: BIAS}, for single tokens.",
    "no_repeat_ngram_size": "There is no such ban. Write repetition_penalty=1.2 to discourage repeats.",
    "num_return_sequences": "Pass a list with one request for each answer, and a temperature above 0.",
    "output_scores": "Write logprobs=N, and read the result's logprobs.",
    "output_logits": "Write logprobs=N, and read the result's logprobs.",
    "streamer": "Call llm.stream, and loop over its pieces.",
    "generation_config": "Pass its values as keywords, such as max_tokens and temperature.",
    "assistant_model": "Leave it out: speculative decoding is on by default.",
    "prompt_lookup_num_tokens": "Leave it out: speculative decoding is on by default.",
    "enable_thinking": 'Write chat_template_kwargs={"enable_thinking": True}, or False.',
    "continue_final_message": 'Write chat_template_kwargs={"continue_final_message": True}.',
    "load_in_8bit": 'Load a checkpoint that is quantised already, or on a CPU write quantization="int8".',
    "load_in_4bit": "Load a checkpoint that is quantised already.",
    "quantization_config": "Load the model with transformers, and pass it with its tokenizer.",
    "attn_implementation": "Leave it out: the runner chooses its attention.",
    "token": "Set HF_TOKEN in the environment, or run `hf auth login`.",
    "cache_dir": "Set HF_HUB_CACHE in the environment.",
    **dict.fromkeys(("pad_token_id", "attention_mask", "padding"), "Leave it out: nothing is padded."),
    **dict.fromkeys(("use_cache", "low_cpu_mem_usage"), "Leave it out: it is always on."),
    **dict.fromkeys(
        ("return_dict_in_generate", "return_full_text"), "Leave it out, and read the result's text."
    ),
    **dict.fromkeys(("early_stopping", "typical_p", "num_beam_groups", "diversity_penalty"), _NO_SUCH),
}
OTHER_NAMES = frozenset({*_RENAMED, *_ADVICE, "do_sample", "guidance_scale", "penalty_alpha", "dola_layers"})


def advice_on(name: str, value: object) -> str:
    """Return the sentence that says what to write in place of one of the `OTHER_NAMES` with this value."""
    shown = f"{value!r:.60}"
    if name in _RENAMED:
        return f"Write {_RENAMED[name]}={shown}."
    if name == "do_sample":
        if value in (False, "false", "False"):
            return "Leave it out: the default, temperature=0, is greedy."
        return "Write temperature=1.0, or any other above 0, to sample."
    if name == "guidance_scale":
        alpha = f"{value - 1:g}" if isinstance(value, int | float) and 1 <= value < 1e9 else "SCALE_LESS_ONE"
        return f'Write method="cad:alpha={alpha}", with a context or a contrast_prompt.'
    if name == "penalty_alpha":
        return f'Write method="contrastive-search:alpha={shown}".'
    if name == "dola_layers":
        return f'Write method="dola:layers={value if value in ("low", "high") else "high"}".'
    return _ADVICE[name]


def advice_on_flag(name: str, typed: str) -> str:
    """Return `advice_on` for the shell, with each `keyword=` written as its flag."""
    value: object = typed
    with suppress(ValueError):
        value = int(typed) if typed.isdecimal() else float(typed)
    keyword = re.compile(r"(?<= )([a-z_]+)=")
    return keyword.sub(lambda found: f"--{found[1].replace('_', '-')} ", advice_on(name, value))
