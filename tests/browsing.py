"""What the tests in a browser do over and over."""

import pytest

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)


def drawn(page):
    page.wait_for_selector(".lw [data-widget]", state="attached")
    page.wait_for_function(
        "[...document.querySelectorAll('[data-widget]:not([data-drawn])')].every(n => n.closest('[hidden]'))"
    )


def visit(page, address):
    page.goto(address)
    drawn(page)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def downloaded(page, folder, button):
    with page.expect_download() as download:
        button.first.click()
    path = folder / download.value.suggested_filename
    download.value.save_as(path)
    return path
