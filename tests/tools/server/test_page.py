"""The chat page, in Chromium, against a real server."""

import asyncio
import json
import re
import shutil

import pytest
from hdcc.runtime import load

from ...csrc.toolchains import missing, need
from .serving import wait_until

HTML = "<img src=x onerror=alert(1)><b>é</b> &amp;\n  two"
PHONE = {"width": 320, "height": 568}


@pytest.fixture(scope="module")
def sync_api():
    try:
        from playwright import sync_api
    except ImportError:
        missing("playwright")
    sync_api.expect.set_options(timeout=30_000)
    return sync_api


@pytest.fixture(scope="module")
def expect(sync_api):
    return sync_api.expect


@pytest.fixture(scope="module")
def browser(sync_api):
    need("chromium")
    # The browser looks up no name, so it can reach nothing but the loopback.
    arguments = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)


@pytest.fixture
def page(browser):
    """A page in which no script may fail, and nothing may break the Content-Security-Policy."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        yield page
    assert faults == []


def steer(page, **fields):
    """Adds fields to the page's requests, to decide what a random model says. Lists the bodies."""
    bodies = []

    def add_fields(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | fields))

    page.route("**/v1/chat/completions", add_fields)
    return bodies


def saying(text):
    return {"grammar": f"start: {json.dumps(text)}"}


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_is_shown_as_text(page, server, expect):
    bodies = steer(page, **saying(HTML))
    page.goto(server.url)
    expect(page.locator("header")).to_contain_text("tiny")
    for count in 1, 2:
        send(page, HTML)
        expect(page.get_by_role("link", name="Download receipt")).to_have_count(count)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert page.locator(".question, .answer").all_inner_texts() == [HTML] * 4
    assert page.locator("main img, main b").count() == 0
    assert [message["content"] for message in bodies[1]["messages"]] == [HTML] * 3

    page.get_by_role("button", name="New chat").click()
    send(page, "Again")
    expect(page.locator(".answer")).to_have_text([HTML])
    assert bodies[2]["messages"] == [{"role": "user", "content": "Again"}]


def test_a_downloaded_receipt_verifies(page, server, served_file, hdcc, tmp_path):
    steer(page, max_tokens=20, temperature=1, seed=2**63 - 1)
    page.goto(server.url)
    send(page, "Hello")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download receipt").press("Enter")
    download.value.save_as(tmp_path / "receipt.json")
    assert str(2**63 - 1) in (tmp_path / "receipt.json").read_text()
    assert not hdcc(f"verify {served_file} --receipt receipt.json").error


def test_reasoning_is_shown_apart(page, serve, served_file, expect):
    model = load(served_file, threads=1)
    model.text.template += "<think>"
    letter, end = model.text.encode("z</think>", with_start=False)
    # The model writes the letter until the penalty has outgrown its lead, and then ends.
    sampling = {"logit_bias": {letter: 100, end: 70}, "frequency_penalty": 2, "temperature": 0}
    steer(page, **saying("Yes."), **sampling)
    page.goto(serve(model).url)
    send(page, "Hello")
    expect(page.locator(".answer")).to_have_text("Yes.")
    expect(page.locator("details .reasoning")).to_have_text(re.compile("^z+$"))
    expect(page.locator("details")).to_be_visible()


def test_a_reply_streams_and_can_be_stopped(page, serve, expect):
    def stalling(app):
        """Holds a stream open after its first letter, until the client leaves."""

        async def stalled(scope, receive, send):
            async def send_and_stall(message):
                start, letter, _ = message.get("body", b"").partition(b'"content":"z')
                if not letter:
                    return await send(message)
                await send(message | {"body": start + letter + b'"}}]}\n\n'})
                try:
                    await asyncio.Event().wait()
                finally:
                    left.append(True)

            await app(scope, receive, send_and_stall)

        return stalled

    left = []
    steer(page, regex="z{200}")
    page.goto(serve(wrap=stalling).url)
    send(page, "Hello")
    expect(page.locator(".answer")).to_have_text("z")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".status")).to_have_text("Stopped.")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    wait_until(lambda: left)


def test_an_error_is_shown_and_the_message_is_kept(page, server, expect):
    page.goto(server.url)
    send(page, "long " * 1000)
    expect(page.get_by_role("alert")).to_contain_text("context")
    expect(page.get_by_label("Message")).to_have_value("long " * 1000)
    expect(page.locator("section")).to_have_count(0)


def test_the_page_asks_for_the_api_key(page, serve, expect):
    steer(page, **saying("Yes."))
    page.goto(serve(api_key="right").url)
    for key, alert in ("wrong", "needs its API key"), ("right", "refused"):
        expect(page.get_by_role("alert")).to_contain_text(alert)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(f"{key}\n")
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("Hello\n")
    expect(page.locator(".answer")).to_have_text("Yes.")


def test_the_page_fits_a_phone(page, server, expect):
    steer(page, **saying("w" * 900))
    page.set_viewport_size(PHONE)
    page.goto(server.url)
    send(page, "m" * 200)
    expect(page.get_by_role("link", name="Download receipt")).to_be_in_viewport(ratio=0.9)
    for name in "Send", "New chat":
        expect(page.get_by_role("button", name=name)).to_be_in_viewport(ratio=1)
    overflow = "boxes => boxes.map(box => box.scrollWidth - box.clientWidth)"
    assert page.locator("html, main").evaluate_all(overflow) == [0, 0]
