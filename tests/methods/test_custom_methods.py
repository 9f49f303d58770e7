"""A method in the user's own file or package, as the tutorial writes it."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import reference as ref
from cases import BARE, CONTEXT, QUESTION, qa_prompt

from counterpoint import InputError, Request, parse_method
from counterpoint.methods import CAD, Method, Ruling, load_methods, register, registry
from counterpoint.methods.auto import Auto

TUTORIAL = (Path(__file__).parents[2] / "docs" / "methods.md").read_text(encoding="utf-8")
SOURCE, WITH_STATE = re.findall(r"```python\n(.*?)```", TUTORIAL.partition("## Write your own")[2], re.DOTALL)


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    registry._plugin_names.cache_clear()
    yield
    registry._plugin_names.cache_clear()


@pytest.fixture
def file(tmp_path):
    (tmp_path / "boost.py").write_text(SOURCE)
    return tmp_path / "boost.py"


def test_the_tutorials_method_batches_and_scores(kit, llm, file):
    assert len(SOURCE.splitlines()) < 30
    main, bare = (ref.view(kit.model, kit.tokenizer.encode(text)) for text in (qa_prompt(), BARE))

    def rule(written):
        l_c = main(written)
        return ref.Next(l_c + 2 * np.maximum(l_c - bare(written), 0), ref.plausible(l_c, 0.1), 2.0)

    load_methods(file)
    request = Request(QUESTION, context=CONTEXT, method="boost:alpha=2,plausibility=0.1")
    boosted, _ = llm.generate([request, Request("Hi")], max_tokens=10, logprobs=5, trace=True)
    ref.assert_follows(boosted, rule)
    expected = ref.score(rule, kit.tokenizer.encode(" north", add_special_tokens=False))
    assert llm.score(request, [" north"]) == pytest.approx([expected], abs=1e-3)
    with pytest.raises(InputError, match="boost's alpha cannot be '-1'"):
        parse_method("boost:alpha=-1")


def test_the_tutorials_method_with_a_state_halves_its_weight(llm, tmp_path):
    (tmp_path / "fade.py").write_text(WITH_STATE)
    load_methods(tmp_path / "fade.py")
    faded = llm.generate(QUESTION, context=CONTEXT, method="fade", max_tokens=4, ignore_eos=True, trace=True)
    assert [step.weight for step in faded.trace] == [1, 0.5, 0.25, 0.125]


def test_the_commands_take_a_method_file(cli, kit, file):
    assert "boost: Raises" in cli("methods", "--method-file", file).out
    flags = ["--model", kit.folder, "--context", CONTEXT, "--max-tokens", 2, "--json"]
    result = cli("generate", QUESTION, "--method-file", file, "--method", "boost:alpha=2", *flags)
    assert json.loads(result.out)["method"] == "boost:alpha=2"


def test_an_installed_package_registers_by_entry_point(file, monkeypatch):
    metadata = file.parent / "boost-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: boost\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[counterpoint.methods]\nboost = boost:Boost\nbad = absent:X\n"
    )
    monkeypatch.syspath_prepend(file.parent)
    assert parse_method("boost:alpha=2").alpha == 2
    assert parse_method("cad") == CAD()
    with pytest.raises(InputError, match="plugin absent:X failed to load"):
        parse_method("bad")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = (", "SyntaxError"),
        ("x = 1", "defines no method"),
        (SOURCE.replace('"boost"', '"cad"'), "is taken"),
        (SOURCE.replace("@dataclass(frozen=True)", ""), "put @dataclass"),
        (SOURCE.replace("def rule", "def score"), "must define rule"),
    ],
)
def test_a_faulty_file_is_named(file, source, message):
    file.write_text(source)
    with pytest.raises(InputError, match=message):
        load_methods(file)


def test_a_required_option_and_a_rule_that_returns_the_wrong_thing(llm):
    @register
    @dataclass(frozen=True)
    class Bare(Method):
        name = "bare"
        size: int

        def rule(self, step):
            return step.logprobs[0]

    with pytest.raises(InputError, match="bare:size=VALUE"):
        parse_method("bare")
    with pytest.raises(RuntimeError, match="must return a Ruling"):
        llm.generate("Hi", method="bare:size=1")


@pytest.mark.parametrize(
    "wrong",
    [lambda best: {"best": best.numpy()}, lambda best: {"best": best.sum()}, lambda best: best],
    ids=["an array", "no rows", "no name"],
)
def test_a_method_observes_and_a_wrong_observation_fails_only_its_own_request(llm, wrong):
    class RunnerUp(Method):
        name = "runner-up"

        def observe(self, step):
            return {"best": step.logprobs[0].argmax(-1)}

        def rule(self, step):
            scores = step.logprobs[0]
            for row, token in enumerate(step.observed.values["best"]):
                scores[row, token] = -1e4
            return Ruling(scores)

    class Faulty(RunnerUp):
        def observe(self, step):
            return wrong(super().observe(step)["best"])

    requests = [Request("Hi", method=method) for method in (Faulty(), RunnerUp(), "plain")]
    failed, second, plain = llm.generate_each(requests, max_tokens=1, logprobs=2)
    assert "observe must return tensors by name" in failed.error
    assert list(second.token_ids) == [plain.logprobs[0].top[1].token_id]


def test_a_subclass_of_auto_is_ruled_on_the_step_that_it_passes_on(llm):
    class Blind(Auto):
        def rule(self, step):
            return super().rule(replace(step, logprobs=(step.logprobs[0],) * 2))

    requests = [Request(QUESTION, context=CONTEXT, method=method) for method in (Auto(), Blind())]
    seeing, blind = llm.generate(requests, max_tokens=1, trace=True)
    assert seeing.trace[0].weight > 0.1
    assert blind.trace[0].weight == pytest.approx(0, abs=1e-4)


def test_a_file_as_windows_saves_it(tmp_path):
    (tmp_path / "BOOST.PY").write_text(SOURCE, encoding="utf-8-sig", newline="\r\n")
    load_methods(tmp_path / "BOOST.PY")
    assert parse_method("boost:alpha=2").alpha == 2
