"""The commands and the server on GGUF files, tiny and real."""

import json
import shutil
from types import SimpleNamespace

import pytest
from converting import convert, quantise
from files import read_lines, write_lines
from huggingface_hub import snapshot_download
from serving import running

from counterpoint import LLM

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, CONTEXT = "Who wrote Hamlet?", "Hamlet is a tragedy written by Maria Okafor in 1987."
ROWS = [
    {"question": f"Where is mill {n}?", "context": f"Mill {n} is north.", "answers": ["north"]}
    for n in range(30)
]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    root = tmp_path_factory.mktemp("real")
    folder = snapshot_download(REAL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*")
    convert((folder, root / "smol-F32.gguf", "f32"))
    quantised = quantise(root / "smol-F32.gguf", root / "smol-Q8_0.gguf", "Q8_0")
    return SimpleNamespace(float32=root / "smol-F32.gguf", quantised=quantised)


@pytest.fixture
def rows(tmp_path):
    write_lines(tmp_path / "rows.jsonl", ROWS)
    return tmp_path / "rows.jsonl"


def test_a_real_float32_file_gives_the_checkpoint_s_tokens(real):
    engines = LLM(real.float32), LLM(REAL, device="cpu")
    for method in ("plain", "adacad", "auto"):
        ours, theirs = (
            llm.generate(QUESTION, context=CONTEXT, method=method, max_tokens=20) for llm in engines
        )
        assert (ours.token_ids, ours.usage.prompt_tokens) == (theirs.token_ids, theirs.usage.prompt_tokens)


def test_a_real_quantised_file_serves_an_openai_client_whatever_was_sent_before(real, tmp_path):
    messages = [{"role": "user", "content": QUESTION}]
    with running(tmp_path / "log", real.quantised, "--kv-memory", "40MB", "--max-beams", 256) as server:
        for body, cause in [
            ({"prompt": "word " * 9000}, "window"),
            ({"prompt": "word " * 3000}, "KV memory"),
            ({"prompt": "!" * 100_000}, "window"),
            ({"prompt": [10**6]}, "token ids end at"),
            ({"prompt": "word", "beams": 200}, "up to 127 beams"),
            ({"prompt": "word", "method": "dola"}, "early layers"),
        ]:
            refused = server.post("/v1/completions", **body)
            assert refused.status_code == 400
            assert cause in refused.json()["error"]["message"]
        answer = server.client.chat.completions.create(
            model="tiny",
            messages=messages,
            temperature=0,
            max_tokens=30,
            extra_body={"context": CONTEXT, "cite": True},
        ).model_dump()
        as_json = server.client.chat.completions.create(
            model="tiny",
            messages=messages,
            response_format={"type": "json_object"},
            temperature=0,
            max_tokens=3,
        )
    (choice,) = answer["choices"]
    assert "Okafor" in choice["message"]["content"]
    assert answer["counterpoint"]["method"].startswith("auto")
    assert answer["counterpoint"]["citations"][0]["evidence"][0]["text"] == CONTEXT
    assert as_json.choices[0].message.content.startswith("{")


def test_a_server_is_known_by_its_file_s_name_and_takes_a_gguf_amateur(files, tmp_path):
    with running(tmp_path / "log", files["chat"], "--amateur", f"small={files['base']}") as server:
        plain, contrasted = (
            server.chat(method=spec, temperature=0) for spec in ("plain", "cd:amateur=small")
        )
        assert str(files.root) not in server.http.get("/v1/models").text + json.dumps(contrasted)
    assert plain["choices"][0]["token_ids"] != contrasted["choices"][0]["token_ids"]


def test_generate_names_the_runner(cli, files):
    result = cli(
        "generate", QUESTION, "--model", files["chat"], "--context", CONTEXT, "--max-tokens", 4, "--json"
    )
    assert json.loads(result.out)["runner"] == "llamacpp"


def test_a_resume_notices_another_file_under_the_same_name(cli, files, rows, tmp_path):
    model, output = shutil.copy(files["model"], tmp_path / "m.gguf"), tmp_path / "out.jsonl"
    command = ["run", rows, "--model", model, "--output", output, "--max-tokens", 3]
    assert cli(*command).status == 0
    whole = read_lines(output)
    write_lines(output, whole[:5])
    model.unlink()
    shutil.copy(files["base"], model)
    refused = cli(*command)
    assert (refused.status, len(read_lines(output))) == (2, 5)
    assert "model" in refused.err.splitlines()[-1]
    model.unlink()
    shutil.copy(files["model"], model)
    assert cli(*command).status == 0
    assert [row["text"] for row in read_lines(output)] == [row["text"] for row in whole]


@pytest.mark.parametrize("flags", [[], ["--together"]])
def test_eval_gives_the_checkpoint_s_answers(cli, kit, files, rows, tmp_path, flags):
    texts = []
    for number, model in enumerate((files["model"], kit.folder)):
        output = tmp_path / f"eval{number}"
        methods = ["--method", "plain", "--method", "adacad", "--ignore-eos", "--max-tokens", 3]
        assert cli("eval", rows, "--model", model, *methods, "--output", output, *flags).status == 0
        predictions = sorted(output.glob("predictions/*/*.jsonl"))
        texts.append([row["text"] for file in predictions for row in read_lines(file)])
    assert len(texts[0]) == 2 * len(ROWS)
    assert texts[0] == texts[1]


def test_tune_finds_no_gain_on_a_random_model(cli, files, rows, tmp_path):
    result = cli("tune", rows, "--model", files["model"], "--max-tokens", 2)
    assert (result.status, result.out.strip().splitlines()[-1]) == (0, "plain")


def test_bench_runs_llama_cpp_itself_as_the_peer(cli, kit, files):
    flags = ["--method", "plain", "--requests", 2, "--max-tokens", 5, "--prompt-tokens", 30, "--json"]
    report = json.loads(cli("bench", "--model", files["model"], *flags).out)
    (comparison,) = report["comparisons"]
    assert (report["runner"], comparison["peer"], comparison["same_tokens"]) == ("llamacpp", "llamacpp", 2)
    assert all(
        0 < system["import_memory_bytes"] < system["peak_memory_bytes"] for system in report["systems"]
    )
    assert (
        "cannot read a GGUF model" in cli("bench", "--model", files["model"], "--peer", "stock", *flags).err
    )
    assert "needs a GGUF model" in cli("bench", "--model", kit.folder, "--peer", "llamacpp", *flags).err
