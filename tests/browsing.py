"""Actions and waits that the browser tests share."""

from contextlib import contextmanager

import pytest

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=90_000)  # A cold server on a busy machine can take half a minute over its first page.
PLOT = "document.querySelector('.lw-plot')"


def drawn(page):
    """Wait until every visible chart on the page has been drawn."""
    page.wait_for_selector(".lw [data-widget]", state="attached")
    page.wait_for_function(
        "[...document.querySelectorAll('[data-widget]:not([data-drawn])')].every(n => n.closest('[hidden]'))"
    )


def visit(page, address):
    page.goto(address)
    drawn(page)


@contextmanager
def slow_link(page):
    """Hold back the page's websocket messages until the block ends. Yields a function that waits for the next one."""
    page.evaluate(
        """() => { window.late = []; window.send = WebSocket.prototype.send;
          WebSocket.prototype.send = function (message) { late.push(send.bind(this, message.slice())); }; }"""
    )
    yield lambda: page.wait_for_function(f"late.length > {page.evaluate('late.length')}")
    page.evaluate(
        """async () => {
          for (const deliver of late.splice(0)) { deliver(); await new Promise((done) => setTimeout(done, 400)); }
          WebSocket.prototype.send = send;
          for (const deliver of late) deliver(); }"""
    )


def open_page(page, menu, title):
    page.get_by_test_id("stTopNavSection").filter(has_text=menu).click()
    # The items of a menu are plain links in Streamlit 1.65.
    page.get_by_role("menuitem", name=title).or_(page.get_by_role("link", name=title, exact=True)).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def run_rows(page):
    """Return the rows of the Runs page's table that its search leaves in sight."""
    return page.locator(".lw-run-table tbody tr:not([hidden])")


def downloaded(page, folder, button):
    """Click `button`, save the download in `folder`, and return its path."""
    with page.expect_download() as download:
        button.first.click()
    path = folder / download.value.suggested_filename
    download.value.save_as(path)
    return path


def point_at(page, words):
    """Move the mouse to the widest bar whose hover text has all of `words`."""
    index = page.evaluate(
        f"""(words) => {{ const {{ x, hovertext }} = {PLOT}.data[0];
          return [...x.keys()].filter((i) => words.every((w) => hovertext[i].includes(w)))
            .sort((a, b) => x[b] - x[a])[0]; }}""",
        words,
    )
    bar = page.locator(".lw-plot .barlayer .point").nth(index)
    bar.scroll_into_view_if_needed()
    box = bar.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator(".lw-plot .hovertext")).to_be_visible()


def click_bar(page, words):
    point_at(page, words)
    page.mouse.down()
    page.mouse.up()


def editor_of(page):
    return page.frame_locator("iframe").locator(".ace_editor")


def expect_in_editor(page, text):
    """Wait until the only editor has `text`. While a rerun replaces the editor, the page has the old one too."""
    page.wait_for_function(
        """(text) => { const frames = document.querySelectorAll("iframe");
          const editor = frames.length === 1 && frames[0].contentDocument?.querySelector(".ace_editor")?.env?.editor;
          return editor && editor.getValue().includes(text); }""",
        arg=text,
        polling=50,
    )


def text_in_editor(page):
    return editor_of(page).evaluate("(node) => node.env.editor.getValue()")


def upload(page, path, content):
    path.write_bytes(content)
    page.locator("input[type=file]").set_input_files(path)


def faint_bars(page):
    """Count the timeline's bars that are dimmed because they are outside the selection."""
    return page.evaluate(f"{PLOT}.data[0].marker.color.filter((colour) => colour.endsWith('33')).length")


def join_class(page, link, name):
    """Open a shared server's link for the class, give a name, and return the student's private link."""
    page.goto(link)
    page.get_by_role("textbox", name="Your name").fill(name)
    press(page, "Join")
    private_link = page.locator(".st-key-welcome code").inner_text()
    press(page, "I have saved it")
    expect(page.locator(".st-key-welcome")).to_have_count(0)
    return private_link
