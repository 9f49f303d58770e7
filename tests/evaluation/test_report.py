import pytest
import yaml
from files import questions, write_lines

HOSTILE = '</p><script>document.title = "run"</script><img src=x onerror=alert(1)> {{ 1 + 1 }} $a_b$'


@pytest.mark.slow
def test_the_report_in_a_browser(cli, kit, browser, tmp_path):
    rows = [
        row | {"question": f"{row['id']} {HOSTILE}", "context": HOSTILE, "kind": HOSTILE}
        for row in questions(4)
    ]
    config = {
        "systems": [
            "plain",
            {"name": f"={HOSTILE}", "method": "adacad:floor=1"},
            kit.spec("lgcd:adapter={adapter}"),
        ]
    }
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config))
    flags = (
        "--model",
        kit.folder,
        "--config",
        tmp_path / "a.yaml",
        "--group-by",
        "kind",
        "--output",
        tmp_path / "out",
    )
    assert cli("eval", write_lines(tmp_path / "a.jsonl", rows), *flags).status == 0
    assert f"'={HOSTILE[:4]}" in (tmp_path / "out" / "table.csv").read_text()

    page, fetched = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto((tmp_path / "out" / "report.html").as_uri())
    assert [url for url in fetched if not url.startswith("data:")] == [page.url]
    assert (page.title(), page.locator("script").count()) == ("Counterpoint evaluation", 0)
    assert HOSTILE in page.locator("article").first.inner_text()
    titles = page.locator("figcaption").all_inner_texts()
    assert [title.split()[1] for title in titles] == ["from"] * 3 + ["weight", "often"]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5
    assert page.locator("article del").count() > 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
