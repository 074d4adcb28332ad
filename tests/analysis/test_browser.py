import dataclasses
import json
import shutil
import socket
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import ROOT, SMALL, free_port, sentences, start, stop
from torchbertscore import Scorer, Scores
from torchbertscore.analysis.report import write_report
from torchbertscore.analysis.runs import Moment, RunKeeper
from torchbertscore.cli.main import main

pytestmark = pytest.mark.browser
HOSTILE = "<script>document.title='x'</script><img src=x> $x$ 今天"
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
TAIL = "zebras graze beyond the limit"
ROWS = [  # group, source, references, and the predictions of "old" and "LT22"
    ("de", "Die Brücke ist zu.", ["The bridge is closed."], "The bridge is shut.", "Apples."),
    ("de", "Es stimmt.", ["That is true.", "Quite right."], "It's true.", "That is true."),
    ("ru", "Это приказ.", ["It is an order."], "It\u2019s an order.", "That is an order."),
    ("ru", "Поезд опоздал.", ["The train is late."], "The train was late.", "train is late " * 4),
    ("th", "ไทย", ["ค้างคาว ผึ้ง"], "ฟ้าผ่า ซื้อ", "ฟ้าผ่า ซื้อ"),
    ("long", "lang", ["the river " * 7 + TAIL], "the river", "a river"),
]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    local = ("file:", "http://127.0.0.1", "data:", "blob:")
    page.route("**/*", lambda r: r.continue_() if r.request.url.startswith(local) else r.abort())
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    is_report = page.url.startswith("file:")
    page.close()
    assert not (is_report and errors)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Reports of the two systems: from their texts, and from saved scores with no model."""
    folder = tmp_path_factory.mktemp("report")
    keys = ("group", "source", "references", "old", "LT22")
    lines = (json.dumps(dict(zip(keys, row, strict=True))) for row in ROWS)
    (folder / "data.jsonl").write_text("\n".join(lines))
    data = f"--data data.jsonl --group_column group --source_column source -m {SMALL}"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for line in [
            f"compare {data} --max_length 16 --pred_column old LT22 --report texts.html",
            *(f"score {data} --max_length 16 --pred_column {n} -o {n}.jsonl" for n in keys[3:]),
            "compare old.jsonl LT22.jsonl --names old LT22 --report saved.html "
            "--measure recall --confidence 0.8",
        ]:
            assert main(line.split()) == 0
    return folder


@pytest.fixture(params=[1280, 640, 390])
def width(page, request):
    page.set_viewport_size({"width": request.param, "height": 800})
    return request.param


@pytest.fixture
def report(page, width, folder):
    page.goto((folder / "texts.html").as_uri())
    return page


def listed(page):
    return [int(text.split()[1]) for text in page.locator(".example .id").all_text_contents()]


def test_selectors_combine_with_search_and_sorting(report):
    assert len(listed(report)) == 12
    report.select_option("#group", "ru")
    assert sorted(listed(report)) == [3, 3, 4, 4]
    report.select_option("#system", label="LT22")
    assert listed(report) == [4, 3]
    report.select_option("#sort", "highest F1")
    assert listed(report) == [3, 4]
    report.fill("#search", "ORDER")
    assert listed(report) == [3]
    report.select_option("#group", label="all")
    report.select_option("#system", label="old")
    for query, rows in {"LT22": [], "0.": [], "it's": [2, 3], "it\u2019s": [2, 3]}.items():
        report.fill("#search", query)
        assert sorted(listed(report)) == rows


def test_two_systems_are_sorted_by_their_gap_and_shown_together(report, folder):
    report.select_option("#system", label="LT22")
    report.select_option("#against", label="old")
    gaps = Scores.load(folder / "LT22.jsonl").f1 - Scores.load(folder / "old.jsonl").f1
    first = report.locator(".example").first
    expect(first).to_contain_text(f"F1 {gaps.min():.4f}")
    for text in ("Die Brücke ist zu.", "The bridge is closed.", "The bridge is shut.", "Apples."):
        expect(first).to_contain_text(text)
    for order, key in {"largest gain": -gaps, "largest gap": -gaps.abs()}.items():
        report.select_option("#sort", order)
        assert listed(report) == (key.argsort(stable=True) + 1).tolist()


def test_the_texts_are_on_screen_and_under_the_figures_on_a_phone(report, width):
    assert report.evaluate("document.documentElement.scrollWidth") <= width
    for example in report.locator(".example").all()[:4]:
        figures = example.locator("header").bounding_box()
        for box in (text.bounding_box() for text in example.locator("dd > .text").all()):
            assert box["x"] + box["width"] <= width and box["width"] > width / 2
            assert width > 640 or box["y"] >= figures["y"] + figures["height"]


@pytest.mark.parametrize("name", ["texts.html", "saved.html"])
def test_the_page_shows_what_casts_doubt_on_a_score(page, width, folder, name):
    page.goto((folder / name).as_uri())
    for warning in ("unknown to the model", "were cut at 16 tokens"):
        expect(page.locator("#warnings")).to_contain_text(warning)
    expect(page.locator("#summary .doubtful:visible", has_text="th")).to_contain_text("unknown")
    page.select_option("#system", label="LT22")
    page.select_option("#flag", "truncated")
    assert page.locator(".reference .unscored").all_text_contents() == [TAIL]
    assert page.locator(".prediction .unscored, dd .flag").count() == 0
    page.select_option("#flag", "repeats itself")
    assert listed(page) == [4]
    page.select_option("#flag", "")
    page.get_by_text("1 other reference").click()
    expect(page.get_by_text("Quite right.")).to_be_visible()


def test_the_statistics_follow_the_flags_and_say_what_they_mean(page, width, folder):
    page.goto((folder / "saved.html").as_uri())
    page.select_option("#summarized", label="LT22")
    low, high = Scores.load(folder / "LT22.jsonl").interval("recall", 0.8)
    expect(page.locator("#summary thead")).to_contain_text("80% interval of recall")
    rows = page.locator("#summary tbody:visible tr")
    expect(rows.first).to_contain_text(f"{low:.4f} to {high:.4f}")
    expect(rows.filter(has_text="long")).to_contain_text("n/a")  # one example
    expect(page.locator("body")).to_contain_text("gap in recall that is significant at 0.2")
    expect(page.locator(".headline").first).to_contain_text("recall")


def test_one_click_on_the_curve_shows_what_got_worse(page, width, scorer, tmp_path):
    refs, run = sentences(30, 0), RunKeeper(tmp_path).run
    for epoch, preds in enumerate([sentences(30, 1), refs, [*refs[:7], "", *refs[8:]]]):
        run.add(
            scorer.score(preds, refs), scorer.settings, "f1", Moment("fit", 5 * epoch + 5, epoch)
        )
    assert main(["compare", str(tmp_path), "--report", str(tmp_path / "r.html")]) == 0
    page.goto((tmp_path / "r.html").as_uri())
    expect(page.locator("#ranking .significant").first).to_contain_text("*")
    assert page.locator("#ranking tr:last-child .significant").count() == 0
    expect(page.locator("#warnings")).to_contain_text("epoch 2, step 15: 1 of 30 examples have an")
    page.get_by_role("button", name="epoch 2").click()
    expect(page.locator("#count")).to_contain_text("1 are worse and 0 better than in epoch 1")
    expect(page.locator(".example").first).to_be_in_viewport()
    assert listed(page)[0] == 8


def test_text_stays_text_and_nothing_is_fetched(page, tmp_path):
    scorer, refs = Scorer("distilbert/distilgpt2", num_layers=1), sentences(60, 0)
    labels = {"groups": "<u>g</u>", "sources": ["</script><img src=x>"] * 60}
    one = scorer.score([HOSTILE, *sentences(59, 1)], refs, **labels)
    systems = {"<b>one</b>": one, "two": scorer.score(refs, refs, **labels)}
    for name, scores in zip("ab", systems.values(), strict=True):
        scores.save(tmp_path / name)
    files = [str(tmp_path / name) for name in ("a", "b", "r.html")]
    settings = ["-m", "distilbert/distilgpt2", "-l", "1"]
    assert main(["compare", *files[:2], "--report", files[2], *settings, "--names", *systems]) == 0
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "r.html").as_uri())
    rows = page.locator(".example")
    expect(rows).to_have_count(100)
    page.click("#more")
    expect(rows).to_have_count(120)
    page.fill("#search", "<SCRIPT>")
    expect(rows).to_have_count(1)
    expect(rows.first).to_contain_text(HOSTILE)
    assert page.title() == "BERTScore report" and len(requests) == 1
    assert page.locator("img, u, th b, dt b").count() == 0


def test_10000_rows_are_searchable_and_only_a_page_of_them_is_drawn(page, scorer, tmp_path):
    scores = scorer.score(sentences(100, 0), sentences(100, 1)).select([*range(100)] * 100)
    texts = [f"{text} number {k}." for k, text in enumerate(scores.predictions)]
    write_report(tmp_path / "r.html", {"a": dataclasses.replace(scores, predictions=texts)}, None)
    page.goto((tmp_path / "r.html").as_uri())
    expect(page.locator("#count")).to_have_text("10,000 of 10,000 rows.")
    expect(page.locator(".example")).to_have_count(100)
    page.fill("#search", "number 9999.")
    assert listed(page) == [10_000]


def test_the_playground_scores_a_pair(page, tmp_path):
    port = free_port()
    server = start(
        ROOT / "examples" / "playground.py", "--port", port, "--model", SMALL, cwd=tmp_path
    )
    try:
        for _ in range(600):
            assert server.poll() is None, server.stderr.read()
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.5)
        page.goto(f"http://127.0.0.1:{port}", wait_until="domcontentloaded")
        result = page.locator("#alignment")
        expect(result).to_contain_text("was sitting", timeout=120_000)
        for label in ("Prediction", "Reference"):
            page.get_by_label(label).first.fill(HOSTILE)
        page.get_by_role("button", name="Score", exact=True).click()
        expect(result).to_contain_text("F1 1.000", timeout=120_000)
        expect(result).to_contain_text(HOSTILE)
        assert result.locator("img, script").count() == 0

        page.get_by_text("鲸鱼喜欢唱歌").click()  # an example, which is scored at once
        expect(result).to_contain_text("铁路票价昂贵", timeout=120_000)
        expect(result).to_contain_text("unknown to the model")
        page.get_by_label("Prediction").first.fill("鲸 " * 1500 + TAIL)
        page.get_by_role("button", name="Score", exact=True).click()
        for text in (TAIL, "Not scored", "were cut at 512", "unknown to the model"):
            expect(result).to_contain_text(text, timeout=120_000)
    finally:
        stop(server)
