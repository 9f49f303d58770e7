"""Steps on the inspection page."""

from playwright.sync_api import expect


def run(page, status="Done."):
    expect(page.locator("#run")).to_be_enabled()
    page.locator("#question").press("Control+Enter")
    expect(page.get_by_role("status")).to_contain_text(status, timeout=60_000)
