"""The inspection page when things go wrong, and with text that is not English."""

import json
import re
import shlex
import signal
import socket

import pytest
import tiny
from browsing import run
from playwright.sync_api import expect
from serving import eventually, running, say

pytestmark = pytest.mark.slow
TOKENIZER = tiny.byte_tokenizer()


def have_it_say(page, url, text, tokens=400):
    """Runs a method that writes this text, and returns its card."""
    if url:
        page.goto(url)
    page.get_by_label("Another method").fill(say(TOKENIZER, text))
    page.get_by_label("Most tokens").fill(str(tokens))
    run(page)
    return page.locator("article").last


def test_the_page_outlives_a_stop_and_a_restart_with_a_key_and_another_model(
    page, chat_folder, kit, tmp_path
):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = ["--port", free.getsockname()[1]]
    with running(tmp_path / "first", chat_folder, *port) as first:
        page.goto(first.url)
        for method in ("cad", "arr"):
            page.get_by_label(method, exact=True).check()
        page.get_by_label("Another method").fill("slow")
        page.get_by_label("Most tokens").fill("1500")
        run(page, "Writing…")
        expect(page.get_by_label("The answer of slow").get_by_role("option").first).to_be_attached()
        first.process.send_signal(signal.SIGINT)
        eventually(lambda: first.process.send_signal(signal.SIGINT) or first.process.poll() is not None)
        assert "Traceback" not in first.log.read_text()
    expect(page.get_by_role("status")).to_contain_text(
        re.compile(r"(failed|finished)\. .*(was lost|was stopped)\.$")
    )
    run(page, "The server cannot be reached.")

    with running(tmp_path / "second", kit.folder, *port, key="sesame"):
        key, refusal = page.get_by_label("API key"), page.locator("#unlock").get_by_role("alert")
        run(page, "needs its API key")
        expect(key).to_be_focused()
        expect(key).to_be_in_viewport()
        for typed, message in [("“sesame”", "curly quotes"), ("wrong", "That key is wrong.")]:
            key.fill(typed)
            key.press("Enter")
            expect(refusal).to_contain_text(message)
        key.fill("sesame")
        key.press("Enter")
        expect(key).to_be_hidden()
        expect(page.locator("article .error")).to_have_count(0)

        card = have_it_say(page, None, " Lyon.\nQuestion: Why?", tokens=30)
        assert {"cad", "arr"} < set(page.locator("article h2").all_text_contents())
        assert card.get_by_role("listbox").text_content() == " Lyon."
        page.reload()
        key.fill("sesame")
        key.press("Enter")
        expect(page.get_by_label("arr", exact=True)).to_be_checked()


def test_refusals_give_advice_that_the_page_can_follow(page, server):
    page.goto(server.url)
    page.get_by_label("Most tokens").fill("1")
    page.locator("#documents").fill("1234567890" * 300)
    run(page, 'No answer was finished. The text is too long for this model. Shorten it, or tick "Cut')
    page.get_by_label("Cut the text to fit").check()
    run(page)
    expect(page.locator("article").first).to_contain_text("1 token, cut off")
    page.locator("#documents").fill("")
    run(page, "1 of 2 answers failed. This method has no context to contrast. Paste a document")


def test_a_heading_does_not_split_a_document_and_the_request_shown_is_the_one_sent(page, server):
    documents = ["Returns\n-------\nWithin 45 days.\n\nSales\n---\nNo refunds.", "It is cold."]
    page.goto(server.url)
    page.locator("#documents").fill("\n---\n".join(documents))
    expect(page.locator("#document-count")).to_have_text("2 documents")
    page.get_by_label("Most tokens").fill("1")
    run(page)
    page.locator("#documents").fill("Changed.")
    expect(page.locator("#document-count")).to_have_text("1 document")
    assert json.loads(shlex.split(page.locator("#request").text_content())[-1])["documents"] == documents


def test_a_character_of_several_tokens_is_one_and_the_end_is_explained(page, server):
    tokens = have_it_say(page, server.url, "北京 서울", tokens=20).get_by_role("option")
    assert tokens.all_text_contents() == ["北", "京", " ", "서", "울", ""]
    assert all(token.bounding_box()["width"] > 0 for token in tokens.all())
    tokens.first.click()
    detail = page.locator("#detail")
    expect(detail).to_contain_text("Token 3 of 3.")
    assert "\ufffd" not in detail.text_content()
    assert {'start of "北"', '"北"'} <= set(detail.locator(".chosen th").all_text_contents())
    moved = max(map(float, re.findall(r"moved ([\d.]+)%", detail.text_content())))
    assert tokens.first.evaluate("token => token.style.getPropertyValue('--share')") == f"{moved}%"
    tokens.last.click()
    expect(detail).to_contain_text("to end its turn")


def test_right_to_left_text_and_the_legend_in_the_dark(page, server):
    page.emulate_media(color_scheme="dark")
    tokens = have_it_say(page, server.url, "مرحبا", tokens=20).get_by_role("option")
    assert tokens.nth(0).bounding_box()["x"] > tokens.nth(1).bounding_box()["x"]
    tokens.first.click()
    page.keyboard.press("ArrowLeft")
    expect(tokens.nth(1)).to_be_focused()
    expect(page.locator("#outputs > p")).to_contain_text("more orange")
    colour = tokens.first.evaluate("token => getComputedStyle(token).backgroundColor")
    red, green, blue = map(float, re.findall(r"[\d.]+", colour)[:3])
    assert red > green > blue


def test_a_tokens_details_are_in_view_on_a_phone(page, server):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(server.url)
    token = have_it_say(page, None, "A line.\n" * 45).get_by_role("option").first
    token.click()
    expect(page.locator("#detail h2")).to_be_in_viewport()
    assert token.bounding_box()["y"] < page.locator("#detail").bounding_box()["y"]


def test_citing_is_announced_and_a_long_passage_opens(page, server):
    family = "👨\u200d👩\u200d👧"
    passage = f"The mill closed in 1902{' and so on' * 13}, here {family} and more."
    page.goto(server.url)
    page.locator("#documents").fill(passage)
    page.get_by_label("Cite").select_option("document")
    page.evaluate("""() => {
        const status = document.getElementById("status");
        window.said = [];
        new MutationObserver((changes) => said.push(...changes.map((change) => change.addedNodes[0]?.data)))
            .observe(status, { childList: true });
    }""")
    card = have_it_say(page, None, "The mill closed in 1902.")
    assert "Finding citations…" in page.evaluate("said")
    text, citations = card.get_by_role("listbox").bounding_box(), card.locator(".citations").bounding_box()
    assert citations["y"] - text["y"] < 60
    assert card.locator("summary").first.text_content().endswith("here …")
    card.locator("summary").first.click()
    expect(card.locator("details > q").first).to_be_visible()
    expect(card.locator("details > q").first).to_have_text(passage)


@pytest.fixture(scope="module")
def base_server(kit, tmp_path_factory):
    named = ["--adapter", f"recall={kit.adapter_folder}", "--amateur", f"small={kit.amateur_folder}"]
    with running(tmp_path_factory.mktemp("base") / "log", kit.folder, *named) as started:
        yield started


@pytest.mark.parametrize(
    ("method", "branches"),
    [("cd:amateur=small", 3), ("proxy:expert=small,anti=small", 4), ("lgcd:adapter=recall,threshold=1", 3)],
)
def test_the_methods_with_other_weights(page, base_server, method, branches):
    page.goto(base_server.url)
    page.get_by_label("Another method").fill(method)
    page.get_by_label("Most tokens").fill("6")
    run(page)
    page.locator("article").last.get_by_role("option").first.click()
    assert page.locator("#detail .rankings").first.locator("table").count() >= branches
    assert ("The gate was open." in page.locator("#detail").text_content()) == method.startswith("lgcd")


def test_a_thinking_models_reasoning_is_set_apart(page, kit, tmp_path):
    tokenizer = tiny.byte_tokenizer(tiny.CHAT_TEMPLATE + "{# </think> #}")
    with running(tmp_path / "log", tiny.save(tmp_path / "model", kit.model, tokenizer)) as server:
        card = have_it_say(page, server.url, "<think>Lyon.</think>Lyon.", tokens=40)
        assert "".join(card.locator(".token.reasoning").all_text_contents()) == "<think>Lyon.</think>"
        assert "".join(card.locator(".token:not(.reasoning)").all_text_contents()) == "Lyon."
