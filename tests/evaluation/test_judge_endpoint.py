"""What a judge is sent, what is kept of its replies, and what never leaves or is stored."""

import base64
import json

import pytest
from evaluating import by_system, script_answers
from files import read_lines, write_lines
from mock_judge import VERDICT, judge, refused, said

from counterpoint.evaluation.measures.endpoint import one_of
from counterpoint.evaluation.urls import public_url

pytestmark = pytest.mark.slow

ANSWERS = {"plain": ["One.", "Two.", "Three."], "cad": ["Uno.", "Dos.", "Tres."]}
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Tell me about Ann Lee."},
    {"role": "assistant", "content": "She is a poet."},
    {"role": "user", "content": "Her age?"},
]


@pytest.fixture
def evaluate(cli, chat_folder, tmp_path, out, monkeypatch):
    script_answers(monkeypatch, ANSWERS)
    # Plots take most of an evaluation's time here.
    monkeypatch.setattr("counterpoint.evaluation.report.draw_all", lambda *_: [])

    def run(url, row=None, measure="judge"):
        data = write_lines(tmp_path / "a.jsonl", [(row or {"question": "Count."}) | {"context": "1, 2"}] * 3)
        systems = "--model", chat_folder, "--method", "plain", "--method", "cad"
        judging = "--measure", measure, "--judge-url", url, "--judge-model", "mock", "--judge-workers", 1
        return cli("eval", data, *systems, *judging, "--output", out)

    return run


def all_output(result, out):
    return result.out + result.err + "".join(path.read_text() for path in out.rglob("*") if path.is_file())


@pytest.mark.parametrize("status", [200, 400, 401])
def test_secrets_in_the_url_reach_the_judge_and_nowhere_else(evaluate, out, status):
    def respond(call):
        return said() if status == 200 else refused(status, f"Bad open/sesame or {call.path} {call.headers}")

    with judge(respond) as (url, calls):
        result = evaluate(url.replace("//", "//ann:open%2Fsesame@") + "?key=hunter2")
    credentials = base64.b64encode(b"ann:open/sesame").decode()
    assert result.status == (status != 200)
    assert calls[0].headers["Authorization"] == f"Basic {credentials}"
    assert calls[0].path == "/v1/chat/completions?key=hunter2"
    assert not [secret for secret in ("sesame", "hunter2", credentials) if secret in all_output(result, out)]


def test_a_key_that_the_judge_repeats_is_not_printed(evaluate, out, monkeypatch):
    monkeypatch.setenv("COUNTERPOINT_JUDGE_KEY", "hunter2\n")
    with judge(lambda call: refused(401, f"Wrong: {call.headers['Authorization']}")) as (url, _):
        assert "Wrong: Bearer ***" in evaluate(url).err


@pytest.mark.parametrize(
    "url",
    [
        "ann:sesame@127.0.0.1/v1",
        "http://ann:sesame/x@127.0.0.1/v1",
        "http://ann:1#sesame@127.0.0.1",
        "sesame",
    ],
)
def test_a_malformed_url_is_refused_unprinted(evaluate, out, url):
    result = evaluate(url)
    assert (result.status, "must be a base URL" in result.err) == (2, True)
    assert "sesame" not in all_output(result, out) + public_url(url)


@pytest.mark.parametrize("meant", [False, True])
def test_openais_variables_go_only_to_the_host_that_they_are_for(evaluate, monkeypatch, meant):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private-gate\nauthorization: private-token")
    for name in ("ORG_ID", "PROJECT_ID", "API_KEY", "ADMIN_KEY"):
        monkeypatch.setenv(f"OPENAI_{name}", f"private-{name}")
    with judge() as (url, calls):
        monkeypatch.setenv("OPENAI_BASE_URL", url if meant else "")
        assert evaluate(url).status == 0
    sent = {value for call in calls for value in call.headers.values() if "private" in value}
    assert sent == ({"private-gate", "private-ORG_ID", "private-PROJECT_ID"} if meant else set())


def test_the_judge_and_the_raters_see_the_whole_conversation(cli, evaluate, out, tmp_path):
    with judge(lambda call: said('{"winner": "tie", "facts": []}')) as (url, calls):
        assert evaluate(url, {"messages": TURNS}, "judge,facts").status == 0
    assert json.loads(calls[0].text.rpartition("\n\n")[2])["conversation"] == TURNS
    cli("sheet", out, "--output", tmp_path / "sheet.csv")
    shown = [read_lines(out / "rows.jsonl")[0]["question"], (tmp_path / "sheet.csv").read_text()]
    for text in (*shown, *(call.text for call in calls)):
        assert all(turn["content"] in text for turn in TURNS)


@pytest.mark.parametrize(
    "reply",
    [
        said('Perhaps {"winner": "A"}, but', "length"),
        said('<think>Perhaps {"winner": "A"}, but'),
        said('[THINK]Perhaps {"winner": "A"}, but', None),
        said(None, "length"),
        said('{"winner": "A"}', "content_filter"),
        (200, {"choices": []}),
        refused(400, "The prompt was filtered.", code="content_filter"),
        refused(400, "Too long.", code="context_length_exceeded"),
        refused(403, "Flagged by moderation."),
        refused(413, "Too large."),
    ],
)
def test_a_cut_off_or_refused_row_is_left_out_and_asked_again(evaluate, out, reply):
    with judge(lambda call: reply if "Dos." in call.text and len(calls) <= 6 else said()) as (url, calls):
        assert evaluate(url).status == 0
        cad = by_system(out)["cad"]
        assert (cad["unparsed"], cad["intervals"]["judge_tie"]["rows"]) == ({"judge": 2}, 2)
        assert evaluate(url).status == 0
    assert (len(calls), by_system(out)["cad"]["intervals"]["judge_tie"]["rows"]) == (8, 3)


def test_cached_thoughts_are_not_a_reply(evaluate, out):
    with judge() as (url, calls):
        evaluate(url)
        cache = out / "cache/replies.jsonl"
        write_lines(cache, [line | {"value": '<think>{"winner": "A"}'} for line in read_lines(cache)])
        evaluate(url)
    assert (len(calls), by_system(out)["cad"]["diagnostics"]["judge_order_mattered"]) == (12, 0)


@pytest.mark.parametrize(
    "reply",
    [
        '<think>{"winner": "A"}</think> B',
        '{"winner": "A"}?</think>{"winner": "B"}',
        '<thinking>{"winner": "A"}</thinking>{"winner": "B"}',
        '[THINK]{"winner": "A"}[/THINK]{"winner": "B"}',
    ],
)
def test_the_verdict_is_read_after_the_reasoning(reply):
    assert one_of(reply, "winner", ("a", "b")) == "b"


def test_a_reply_in_parts_is_read_without_its_thinking_part(evaluate, out):
    parts = [{"type": "thinking", "text": '{"winner": "A"}'}, {"type": "text", "text": VERDICT}]
    with judge(lambda call: said(parts)) as (url, _):
        evaluate(url)
    assert by_system(out)["cad"]["unparsed"] == {"judge": 0}


def test_a_judge_that_takes_no_temperature_is_asked_without(evaluate, out):
    def respond(call):
        return (
            refused(400, "Unsupported value.", param="temperature") if "temperature" in call.body else said()
        )

    with judge(respond) as (url, calls):
        result = evaluate(url)
    assert (result.status, len(calls), by_system(out)["cad"]["unparsed"]) == (0, 7, {"judge": 0})
    assert "does not take temperature 0" in result.err


def test_a_judge_that_refuses_everything_is_an_error(evaluate):
    with judge(lambda call: refused(400, "No such model.")) as (url, _):
        result = evaluate(url)
    assert (result.status, "No such model." in result.err) == (1, True)
