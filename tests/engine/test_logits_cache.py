"""Methods that ask the same of a model share one computation, and each still gives its own result."""

import pytest
from cases import CONTEXT, QUESTION, SCORING_SPECS, SPECS

from counterpoint import LLM, Query, Request, TokenQuery

SHORT = {"max_tokens": 8, "ignore_eos": True}
THRESHOLDS = [f"lgcd:adapter={{adapter}},threshold={threshold}" for threshold in (0.1, 0.5, 0.9)]


def sharing(kit, **settings):
    return LLM(kit.folder, device="cpu", **{"speculation": False, "output_memory": "8MB"} | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_batch": 3, "max_step_tokens": 20},
        {"kv_memory": "400KB"},
        {"output_memory": 1},
        {"speculation": True, "prefix_memory": 0},
        {"runner": "stock"},
    ],
    ids=str,
)
def test_every_method_gives_its_own_result(kit, llm, settings):
    shared = sharing(kit, **settings)
    specs = [spec for spec in SPECS if "runner" not in settings or "shared" not in spec]
    requests = [Request(QUESTION, context=CONTEXT, method=kit.spec(spec), **SHORT) for spec in specs]
    requests += [
        Request(QUESTION, context=CONTEXT, method=spec, beams=3, **SHORT) for spec in ("cad", "adacad")
    ]
    assert [result.token_ids for result in shared.generate(requests)] == [
        result.token_ids for result in llm.generate(requests)
    ]
    queries = [
        Query(Request(QUESTION, context=CONTEXT, method=kit.spec(spec)), [" north", " south", " north"])
        for spec in specs
        if spec in SCORING_SPECS
    ]
    for ours, theirs in zip(shared.score_each(queries), llm.score_each(queries), strict=True):
        assert [result.logprob for result in ours] == pytest.approx(
            [result.logprob for result in theirs], abs=1e-3
        )
    assert shared.stats.kv_bytes == 0


@pytest.mark.parametrize("max_batch", [1, 64])
def test_further_settings_of_a_method_are_scored_for_free(kit, max_batch):
    def tokens_fed(specs):
        llm = sharing(kit, max_batch=max_batch, prefix_memory=0)
        queries = [Query(Request(QUESTION, method=kit.spec(spec)), [" north", " south"]) for spec in specs]
        assert all(isinstance(scores, list) for scores in llm.score_each(queries))
        return llm.stats.tokens_fed

    assert tokens_fed([*THRESHOLDS, "plain", "lgcd:base=self"]) == tokens_fed(THRESHOLDS[:1])


def test_answers_share_every_step_until_they_part(kit):
    llm = sharing(kit, prefix_memory=0)
    llm.generate(QUESTION, context=CONTEXT, method="cad", **SHORT)
    alone = llm.stats.tokens_fed
    llm.clear_prefixes()
    specs = ["cad", "cad:alpha=1.0001", "cad:plausibility=1e-9"]
    llm.generate([Request(QUESTION, context=CONTEXT, method=spec, **SHORT) for spec in specs])
    assert llm.stats.tokens_fed == 2 * alone


def test_a_follower_goes_on_when_its_leader_is_cancelled(kit, llm):
    shared = sharing(kit)
    leader, follower = (
        shared.stream(QUESTION, context=CONTEXT, max_tokens=40, ignore_eos=True) for _ in "ab"
    )
    next(iter(leader))
    leader.close()
    assert "".join(follower) == llm.generate(QUESTION, context=CONTEXT, max_tokens=40, ignore_eos=True).text


def test_a_query_has_its_own_method_and_floor(kit, llm):
    spec = "lgcd:base=self,candidates=1"
    result, given = TokenQuery([5, 6], [7, 8], spec, -20), TokenQuery([5, 6], [7, 8])
    (floored,), (plain,) = llm.score_each([result, given])
    assert floored.logprob == pytest.approx(-40)
    assert floored == next(llm.score_each([given], method=spec, mask_floor=-20))[0] != plain
