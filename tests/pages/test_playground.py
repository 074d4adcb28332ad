from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support import ROOT, SMALL, WORDS, free_port, start, stop, wait_for_port

pytestmark = pytest.mark.browser
HOSTILE = "<script>document.title='x'</script><img src=x> $x$ 今天"
RUN = "**/gradio_api/run/*"
TAIL = "zebras graze beyond the limit"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """The model has no baseline for this language, so rescaling is an error."""
    port, script = free_port(), ROOT / "examples" / "playground.py"
    flags = "--port", port, "--model", SMALL, "--lang", "sw"
    server = start(script, *flags, cwd=tmp_path_factory.mktemp("playground"))
    try:
        wait_for_port(port, server)
        yield f"http://127.0.0.1:{port}"
    finally:
        stop(server)


@pytest.fixture
def result(page, address):
    page.goto(address, wait_until="domcontentloaded")
    result = page.locator("#alignment")
    expect(result).to_contain_text("was sitting")
    return result


def test_typed_texts_are_not_kept_in_the_browsers_storage(page, address, result):
    fill(page, Prediction="a private diagnosis")
    expect(result).to_contain_text("a private diagnosis")
    stored = page.context.storage_state(indexed_db=True), page.evaluate("({...sessionStorage})")
    assert "private" not in str(stored)
    assert page.request.get(f"{address}/gradio_api/runs").status == 404


def test_texts_survive_a_lost_connection_and_are_scored_when_it_is_back(page, result):
    page.context.set_offline(True)
    fill(page, Prediction="typed while offline", Reference="and this too")
    expect(result).to_contain_text("Waiting for the server")
    page.context.set_offline(False)
    for text in ("typed while offline", "and this too"):
        expect(result).to_contain_text(text)
    page.wait_for_timeout(3000)  # Gradio would look for the server after two seconds, and reload
    expect(page.get_by_role("textbox", name="Prediction")).to_have_value("typed while offline")


def fill(page, **texts):
    for label, text in texts.items():
        page.get_by_role("textbox", name=label).fill(text)


@contextmanager
def held_run(page):
    """Holds back the page's requests for a score, and gives a function that waits for the next."""
    held, is_open = [], False

    def hold(route):
        is_example = len(route.request.post_data_json["data"]) == 1
        return route.continue_() if is_open or is_example else held.append(route)

    page.route(RUN, hold)

    def next_run():
        for _ in range(2400):
            if held:
                return held.pop(0)
            page.wait_for_timeout(50)
        pytest.fail("the page asked for no run")

    yield next_run
    is_open = True
    for route in held:
        route.continue_()


def test_the_result_belongs_to_the_texts_in_the_boxes(page, width, result):
    with held_run(page) as next_run:
        fill(page, Prediction="first edit")
        first = next_run()
        expect(result).to_have_text("Scoring…")
        fill(page, Prediction="second edit")
        page.get_by_role("button", name="Score", exact=True).click()
        first.continue_()
        second = next_run()  # so the first answer has come, and it is out of date
        expect(result).to_have_text("Scoring…")
        assert second.request.post_data_json["data"][0] == "second edit"
        second.continue_()
    expect(result).to_contain_text("second edit")

    with held_run(page) as next_run:
        page.get_by_text("The flight leaves").click()
        first = next_run()
        page.get_by_text("鲸鱼喜欢唱歌").click()
        expect(page.get_by_role("textbox", name="Reference")).to_have_value("铁路票价昂贵")
        expect(result).to_have_text("Scoring…")
        first.continue_()
    for text in ("鲸鱼喜欢唱歌", "铁路票价昂贵"):
        expect(result).to_contain_text(text)

    page.get_by_label("Rescale").check()
    expect(result).to_have_text(
        f"{SMALL} has no baseline for 'sw'. Untick “Rescale with the baseline”."
    )
    page.get_by_label("Rescale").uncheck()
    expect(result).to_contain_text("铁路票价昂贵")


def test_text_stays_text_and_messages_speak_of_the_boxes(page, result):
    fill(page, Prediction=HOSTILE, Reference=HOSTILE)
    expect(result).to_contain_text("F1 1.000")
    expect(result).to_contain_text(HOSTILE)
    assert result.locator("img, script").count() == 0
    fill(page, Prediction="the river 😀", Reference="the river 🔥")
    expect(result.locator(".heatmap .unknown")).to_have_text(["🔥", "😀"])
    expect(result).to_contain_text("tokens are unknown to the model")
    fill(page, Prediction="鲸 " * 600 + TAIL, Reference="")
    for text in (
        "The Reference box is empty",
        "knows little of the Prediction box",
        TAIL,
    ):
        expect(result).to_contain_text(text)
    assert "long_text" not in result.text_content()


def test_a_heat_map_of_40_tokens_can_be_read_and_addresses_wrap(page, width, result):
    words = [word for word in 2 * WORDS if word != "unbelievably"]
    fill(page, Prediction=" ".join(words[:40]), Reference=" ".join(words[5:45]))
    expect(result.locator("td")).to_have_count(1600)
    result.locator("td").last.scroll_into_view_if_needed()
    for label in (result.locator("thead th").last, result.locator("tbody th").last):
        expect(label).to_be_in_viewport(ratio=0.9)
        assert min(label.locator("span").bounding_box()[side] for side in ("width", "height")) >= 12
    fill(page, Prediction="https://example.org/" + "a1b2c3" * 40)
    expect(result).to_contain_text("a1b2c3" * 40)
    box = result.locator("[dir=auto]").first.bounding_box()
    assert box["x"] + box["width"] <= width
    assert page.evaluate("document.documentElement.scrollWidth") <= width
