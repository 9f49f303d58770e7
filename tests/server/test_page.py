import json
import shlex

import pytest
from browsing import run
from cases import CONTEXT, QUESTION
from playwright.sync_api import expect
from serving import USER, eventually, running, say

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>'"


def test_answers_stand_side_by_side_and_tokens_open_by_keyboard(page, server, library):
    page.goto(server.url)
    page.get_by_label("Documents").fill(f"{CONTEXT}\n---\nIt is cold.")
    page.get_by_label("Question").fill(QUESTION)
    page.get_by_label("Most tokens").fill("12")
    page.get_by_label("lgcd:adapter=recall").check()
    run(page)
    expect(page.locator("article h2")).to_have_text(["plain", "auto", "lgcd:adapter=recall"])
    assert len({answer.bounding_box()["y"] for answer in page.locator("article").all()}) == 1
    wanted = library.generate(messages=USER, context=[CONTEXT, "It is cold."], max_tokens=12, trace=True)
    tokens = page.get_by_label("The answer of auto").get_by_role("option")
    assert "".join(tokens.all_text_contents()) == wanted.text
    assert (
        len(set(tokens.evaluate_all("all => all.map(token => getComputedStyle(token).backgroundColor)"))) > 3
    )

    page.locator("#run").focus()
    for key in ("Tab", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    captions = page.locator("#detail caption").all_text_contents()
    assert captions[:3] == ["main branch", "context-free branch", "after the contrast"]
    second = [step for step in wanted.trace if step.text][1]
    expect(page.locator("#detail")).to_contain_text(f"Divergence {second.divergence:.3f}")

    command = shlex.split(page.locator("#request").text_content())
    replayed = server.http.post(command[1], json=json.loads(command[command.index("-d") + 1])).json()
    assert replayed["choices"][0]["message"]["content"] == wanted.text


def test_text_stays_text_on_a_narrow_screen(page, server, library):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(server.url)
    page.get_by_role("button", name="Summary").click()
    expect(page.get_by_label("Question")).to_have_value("Summarize the document in one sentence.")
    page.get_by_label("Documents").fill(MARKUP)
    page.get_by_label("Another method").fill(say(library.tokenizer, MARKUP))
    run(page)
    page.get_by_role("option").last.click()
    page.get_by_text("The equivalent request").click()
    expect(page.get_by_role("listbox").last).to_contain_text(MARKUP)
    assert json.loads(shlex.split(page.locator("#request").text_content())[-1])["documents"] == [MARKUP]
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_errors_show_and_stop_cancels(page, server):
    page.goto(server.url)
    page.get_by_label("Documents").fill("")
    page.get_by_label("Another method").fill("slow")
    page.get_by_label("Most tokens").fill("1500")
    page.get_by_label("Question").fill(QUESTION)
    cancelled = server.metric("requests_total", method="slow", outcome="cancelled")
    page.get_by_role("button", name="Run").click()
    expect(page.locator("article .error")).to_contain_text("no context")
    expect(page.get_by_label("The answer of slow").get_by_role("option").first).to_be_attached()
    page.get_by_role("button", name="Stop").click()
    eventually(lambda: server.metric("requests_total", method="slow", outcome="cancelled") > cancelled)


def test_the_users_text_outlasts_examples_and_reloads(page, server):
    documents, restore = page.get_by_label("Documents"), page.get_by_role("button", name="Restore my text")
    page.goto(server.url)
    page.get_by_role("button", name="Summary").click()
    expect(restore).to_be_hidden()
    documents.fill("My contract.")
    page.get_by_label("Question").fill("When does it end?")
    page.reload()
    expect(documents).to_have_value("My contract.")

    for name in ("Summary", "Two documents"):
        page.get_by_role("button", name=name).click()
    documents.fill("My second text.")
    page.get_by_role("button", name="Changed fact").click()
    page.reload()
    for text in ("My second text.", "My contract."):
        restore.click()
        expect(documents).to_have_value(text)
    expect(page.get_by_label("Question")).to_have_value("When does it end?")
    restore.click()
    expect(documents).to_have_value("My second text.")


def test_each_page_sends_a_salt_of_its_own(page, server):
    salts = []
    page.on("request", lambda sent: sent.method == "POST" and salts.append(sent.post_data_json["cache_salt"]))
    for _ in range(2):
        page.goto(server.url)
        page.get_by_label("Most tokens").fill("1")
        run(page)
    assert salts[0] == salts[1] != salts[2] == salts[3]


def test_a_key_unlocks_a_model_with_no_chat_template_and_cut_documents_are_named(page, kit, tmp_path):
    with running(tmp_path / "log", kit.folder, "--truncate", key="sesame") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        run(page)
        assert server.metric("requests_total", method="auto", outcome="finished") == 1
        assert "sesame" not in page.locator("#request").text_content()
        expect(page.get_by_label("Notes on auto")).to_be_hidden()

        documents = ["1234567890" * 300, "The door code is 4711."]
        page.get_by_label("Documents").fill("\n---\n".join(documents))
        run(page)
        command = shlex.split(page.locator("#request").text_content())
        notes = server.http.post(command[1], content=command[-1]).json()["counterpoint"]["notes"]
        assert notes
        expect(page.get_by_label("Notes on auto").get_by_role("listitem")).to_have_text(notes)


def test_citations_show_a_documents_text_as_text(page, server, library):
    documents = [f"{CONTEXT} {MARKUP}", "It is cold."]
    page.goto(server.url)
    page.get_by_label("Documents").fill("\n---\n".join(documents))
    page.get_by_label("Question").fill(QUESTION)
    page.get_by_label("Most tokens").fill("40")
    page.get_by_label("Cite").select_option("document")
    run(page)
    wanted = library.generate(messages=USER, context=documents, max_tokens=40, cite=True).citations
    quoted = [source.text for citation in wanted for source in citation.sources]
    assert documents[0] in quoted
    assert page.locator("article").last.locator("q").all_text_contents() == quoted


def test_unsupported_sentences_are_marked_and_a_refusal_is_shown(page, server, library):
    page.goto(server.url)
    page.get_by_label("Documents").fill("The mill closed in 1902. It is a museum now.")
    page.get_by_label("Question").fill("When did the mill close?")
    page.get_by_label("Another method").fill(
        say(library.tokenizer, f"It is a museum now. The mill closed in 1905 {MARKUP}.")
    )
    page.get_by_label("Most tokens").fill("90")
    page.get_by_label("Mark unsupported sentences").check()
    run(page)
    answer = page.locator("article").last
    expect(answer.locator("mark")).to_have_text([f"The mill closed in 1905 {MARKUP}."])
    expect(answer.locator(".check")).to_contain_text("Document 1: The mill closed in 1902.")

    page.get_by_label("Question").fill("Who is the mayor of Oslo?")
    page.get_by_label("Decline if").check()
    run(page)
    expect(page.get_by_label("The answer of plain")).to_have_text(
        "The documents do not answer this question."
    )
