"""A context method with LGCD. `cases.py` holds it to the reference in every other test."""

import pytest
import reference as ref
from cases import BARE, CONTEXT, QUESTION, qa_prompt

from counterpoint import CAD, LGCD, AdaCAD, Combined, InputError, parse_method

ASKED = {"context": CONTEXT, "max_tokens": 16, "ignore_eos": True}


def test_either_order_parses_to_one_method_that_prints_as_its_spec():
    method = Combined(AdaCAD(floor=0.3), LGCD(adapter="a + b"))
    assert str(method) == 'adacad:floor=0.3 + lgcd:adapter="a + b"'
    assert parse_method(str(method)) == parse_method('lgcd:adapter="a + b"  +  adacad:floor=0.3') == method
    with pytest.raises(InputError, match="cannot be combined"):
        Combined(LGCD(base="x"), CAD())


@pytest.mark.filterwarnings("ignore:The gate")
@pytest.mark.parametrize(
    ("both", "alone"),
    [
        ("cad:alpha=0,plausibility=0 + lgcd:adapter={adapter}", "lgcd:adapter={adapter}"),
        ("adacad + lgcd:adapter={adapter},threshold=0,candidates=1000", "adacad"),
        ("cad:plausibility=0.2 + lgcd:adapter={adapter},beta=0", "cad:plausibility=0.2"),
    ],
)
def test_with_one_part_switched_off_it_is_the_other(kit, llm, both, alone):
    specs = [kit.spec(both), kit.spec(alone)]
    first, second = (llm.generate(QUESTION, method=spec, temperature=1, seed=1, **ASKED) for spec in specs)
    assert first.token_ids == second.token_ids
    first, second = (llm.score(QUESTION, [" north"], context=CONTEXT, method=spec) for spec in specs)
    assert first == pytest.approx(second, abs=1e-3)


def test_a_part_keeps_its_own_state_mask_and_branches(kit, llm):
    texts = qa_prompt(), BARE, qa_prompt("Cats.")
    main, bare, irrelevant = (ref.view(kit.model, kit.tokenizer.encode(text)) for text in texts)
    base = ref.view(kit.base, kit.tokenizer.encode(texts[0]))
    for spec, rule in {
        "cad:plausibility=0.2 + lgcd:base=self,threshold=adaptive,candidates=3": ref.combined(
            ref.cad(main, bare, 1, 0.2), main, threshold="adaptive", candidates=3
        ),
        "confcd:irrelevant=Cats. + lgcd:base={base},rank=full": ref.combined(
            ref.confcd(main, bare, irrelevant), base
        ),
    }.items():
        ref.assert_follows(
            llm.generate(QUESTION, method=kit.spec(spec), trace=True, logprobs=200, **ASKED), rule
        )


def test_a_summary_template_sets_the_floor_of_the_part(llm):
    done = llm.generate(context=CONTEXT, template="summary", method="adacad + lgcd:base=self", max_tokens=1)
    assert done.method == "adacad:floor=0.3 + lgcd:base=self"
