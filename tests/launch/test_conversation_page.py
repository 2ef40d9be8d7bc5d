"""The page at /, in a browser."""

import json
import time

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 30


def send_utterance(page, text):
    page.fill("#user", text)
    page.press("#user", "Enter")
    expect(page.locator("#send")).to_be_enabled()
    expect(page.locator("#user")).to_have_value("")


def check_pending_requests(page):
    """Holds each request, to test what happens between a send and its response."""
    routes = []
    page.route("**/v1/update", lambda route: routes.append(route))
    user_input, error = page.locator("#user"), page.locator("#error")

    def start_request(text):
        routes.clear()
        user_input.fill(text)
        user_input.press("Enter")
        expect(page.locator(".unanswered")).to_have_text(text)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not routes and time.monotonic() < deadline:
            page.wait_for_timeout(10)  # Playwright runs route handlers only during its own calls
        return routes[0]

    route = start_request("first")
    user_input.fill("second")
    page.fill("#system", "Anything else?")
    route.continue_()
    expect(page.locator(".effect")).to_have_count(1)
    expect(user_input).to_have_value("second")
    expect(page.locator("#system")).to_have_value("Anything else?")
    expect(page.locator("#system")).to_be_focused()
    page.click("#undo")
    expect(user_input).to_have_value("first second")
    page.fill("#system", "")

    for button, expected_text in {"#undo": "cancelled", "#reset": ""}.items():
        route = start_request("cancelled")
        page.click(button)
        route.continue_()
        expect(user_input).to_have_value(expected_text)

    for response, cause in [
        ({"status": 502, "body": "<h1>Bad Gateway</h1>"}, "HTTP 502"),
        ({"status": 503, "json": {"error": {"code": 503}}}, "HTTP 503"),
        ({"status": 200, "body": "<h1>Log in</h1>"}, "HTTP 200"),
        ({"status": 200, "json": {}}, "HTTP 200"),
    ]:
        route = start_request("failed")
        user_input.fill("typed")
        route.fulfill(**response)
        expect(error).to_contain_text(cause)
        expect(user_input).to_have_value("failed typed")
    start_request("refused").abort()
    expect(error).to_contain_text("connection to the server failed")
    route = start_request("unanswered")
    page.clock.fast_forward("00:16")
    expect(error).to_contain_text("within 15 s")
    expect(user_input).to_have_value("unanswered")
    expect(page.locator("#log")).to_be_empty()
    route.abort()
    page.unroute("**/v1/update")


def test_slots_fill_and_undo_and_reset_restore_earlier_states(page, start_server_process, toy_run):
    with start_server_process(f"--model={toy_run}/model") as (_, url):
        page.goto(url)
        values = page.locator(".slot .value")
        expect(values).to_have_text(["unset", "unset"])
        send_utterance(page, "i like thai")
        page.fill("#system", "Where?")
        page.fill("#act", "request")
        page.fill("#act-slot", "area")
        page.click("text=Add act")
        with page.expect_request("**/v1/update") as request_info:
            send_utterance(page, "any")
        assert request_info.value.post_data_json["system_acts"] == [{"act": "request", "slot": "area"}]
        expect(values).to_have_text(["thai", "dontcare"])
        expect(page.locator(".ignored", has_text="request area")).to_have_count(0)
        page.select_option("#speaker", "user_acts")
        page.fill("#act-slot", "phone")
        page.fill("#user", "their phone please")
        page.click("#send")
        expect(page.locator("#error")).to_contain_text("no name")
        page.fill("#act", "request")
        send_utterance(page, "their phone please")
        expect(page.locator(".ignored").last).to_contain_text("user: request phone")  # G-SAT reads no user acts
        expect(page.locator("#requests")).to_have_text("phone")
        page.click("#undo")
        page.click("#undo")
        expect(values).to_have_text(["thai", "unset"])
        expect(page.locator("#system")).to_have_value("Where?")
        page.fill("#user", "x" * 10_001)
        page.click("#send")
        expect(page.locator("#error")).to_contain_text("limit")
        page.click("#reset")
        expect(values).to_have_text(["unset", "unset"])
        for width, height in [(360, 560), (640, 300), (844, 340)]:
            page.set_viewport_size({"width": width, "height": height})
            page.evaluate("scrollTo(0, 0)")
            expect(page.locator("#user")).to_be_in_viewport(ratio=1)
            assert page.evaluate("document.documentElement.scrollWidth") == width


def test_names_and_utterances_are_escaped_and_pending_requests_lose_no_input(
    page, start_server_process, markup_text, tmp_path
):
    (tmp_path / "schema.json").write_text(json.dumps({"slots": {markup_text: {}, "constructor": {}}}))
    page.clock.install()
    with start_server_process("--model=rule", f"--schema={tmp_path}/schema.json") as (_, url):
        page.goto(url)
        page.select_option("#speaker", "user_acts")
        for field, text in {
            "#system": markup_text,
            "#act": "inform",
            "#act-slot": markup_text,
            "#act-value": markup_text,
        }.items():
            page.fill(field, text)
        send_utterance(page, markup_text)
        expect(page.locator(".slot .value")).to_have_text([markup_text, "unset"])
        expect(page.locator(".said.system")).to_have_text(markup_text)
        expect(page.locator(".said.user")).to_contain_text(markup_text)
        expect(page.locator(".ignored")).to_contain_text(["The system's text"])
        expect(page.locator("img, b")).to_have_count(0)
        page.click("#reset")
        check_pending_requests(page)


def test_local_time_is_sent_and_lists_changes_and_unmatched_values_are_shown(
    page, start_server_process, typed_schema, markup_text
):
    def inform(slot, value):
        for field, text in {"#act": "inform", "#act-slot": slot, "#act-value": value}.items():
            page.fill(field, text)
        page.click("text=Add act")

    page.context.new_cdp_session(page).send("Emulation.setTimezoneOverride", {"timezoneId": "Asia/Tokyo"})
    page.clock.set_fixed_time("2027-03-15T23:30:00Z")
    with start_server_process("--model=rule", f"--schema={typed_schema}") as (_, url):
        page.goto(url)
        page.select_option("#speaker", "user_acts")
        for slot, value in [("date", "today"), ("toppings", "ham"), ("toppings", "olives"), ("guests", markup_text)]:
            inform(slot, value)
        send_utterance(page, "ham and olives today")
        expect(page.locator(".value .chip")).to_have_text(["ham", "olives"])
        expect(page.locator(".effect").first).to_have_text("date = 2027-03-16 · toppings = [ham, olives]")
        expect(page.locator(".unmatched")).to_contain_text([markup_text] * 2)
        expect(page.locator("img, b")).to_have_count(0)
        page.fill("#now", "2030-01-01T09:00")
        inform("date", "tomorrow")
        send_utterance(page, "tomorrow")
        expect(page.locator(".effect").last).to_have_text("date = 2030-01-02 (was 2027-03-16)")
        expect(page.locator(".slot.changed")).to_have_count(1)
