import dataclasses
import json
import random
import re
import time

import pytest
from playwright.sync_api import expect

from tests.internals.files import lower_the_reports_rows, main, save_run, write_report, write_run
from tests.support import SMALL, SMALL_NLI, WORDS, sentences
from torchbertscore import Scorer, Scores

pytestmark = pytest.mark.browser
HOSTILE = "<script>document.title='x'</script><img src=x> $x$ 今天"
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
def folder(tmp_path_factory):
    """Reports of the two systems: from their texts, and from saved scores with no model."""
    folder = tmp_path_factory.mktemp("report")
    keys = ("group", "source", "references", "old", "LT22")
    lines = (json.dumps(dict(zip(keys, row, strict=True))) for row in ROWS)
    (folder / "data.jsonl").write_text("\n".join(lines))
    data = f"--data data.jsonl --group_column group --source_column source -m {SMALL}"
    data += " --max_length 16 --long_text truncate"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for line in [
            f"compare {data} --pred_column old LT22 --report texts.html",
            *(f"score {data} --pred_column {n} -o {n}.jsonl" for n in keys[3:]),
            "compare old.jsonl LT22.jsonl --names old LT22 --report saved.html "
            "--measure recall --confidence 0.8",
        ]:
            assert main(line.split()) == 0
    return folder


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


@pytest.mark.parametrize("width", [1280, 640, 390], indirect=True)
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
    refs = sentences(30, 0)
    epochs = [sentences(30, 1), refs, [*refs[:7], "", *refs[8:]]]
    save_run(tmp_path, [scorer.score(preds, refs) for preds in epochs], scorer)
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


@pytest.fixture(scope="module")
def dip(scorer, tmp_path_factory):
    """Ten epochs of which the first is nonsense and epoch 7 dips, in a report too small for all."""
    rng, refs = random.Random(0), [" ".join(random.Random(k).sample(WORDS, 6)) for k in range(546)]

    def with_mistakes(text, count):
        return " ".join([*text.split()[count:], *rng.sample(WORDS, count)])

    epochs = [[str(k) for k in range(len(refs))]]
    for epoch in range(1, 10):
        counts = rng.choices([0, 1, 3], [6, 3, 1] if epoch == 7 else [9, 1, 0], k=len(refs))
        epochs.append(list(map(with_mistakes, refs, counts)))
    groups = [f"part {k % 2}" for k in range(len(refs))]
    epochs = [scorer.score(preds, refs, groups=groups) for preds in epochs]
    with pytest.MonkeyPatch.context() as patch:
        lower_the_reports_rows(patch, 3400)
        address = write_run(tmp_path_factory.mktemp("dip") / "r.html", epochs, scorer)
    return address, epochs[7].f1.double() - epochs[6].f1.double()


def test_a_dip_after_a_weak_first_epoch_is_listed_coloured_and_counted(page, width, dip):
    address, gaps = dip
    page.goto(address)
    page.get_by_role("button", name="epoch 7").click()
    counts = f"{(gaps < -1e-6).sum()} are worse and {(gaps > 1e-6).sum()} better than in epoch 6"
    expect(page.locator("#count")).to_contain_text(f"340 rows. Of all 546 examples, {counts}")
    assert listed(page)[:50] == (gaps.argsort()[:50] + 1).tolist()
    for example in page.locator(".example").all()[:5]:
        assert example.locator(".prediction mark").count() >= 12
        assert example.locator(".uncoloured").count() == 0
    page.select_option("#sort", "example")
    plain = page.locator("dd:has(> .prediction):not(:has(mark))")
    assert plain.count() == page.get_by_text("not coloured").count() > 0
    assert plain.count() == plain.locator(".uncoloured").count()


# What the controls say, and the rows under them.
VIEW = """[...document.querySelectorAll("select, input, #count, .example header")]
    .map((element) => element.value ?? element.textContent)"""
SET = """Object.assign(document.getElementById("{}"), {{ value: "{}" }})
    .dispatchEvent(new Event("{}"))"""


def expect_view(tab, view):
    """Back and Forward return before the page has drawn its rows."""
    for _ in range(1200):
        if tab.evaluate(VIEW) == view:
            return
        time.sleep(0.1)
    assert tab.evaluate(VIEW) == view


@pytest.mark.parametrize("pixels", [1280, 390])
@pytest.mark.parametrize("browser", ["page", "firefox"], ids=["chromium", "firefox"])
def test_a_link_a_reload_and_back_give_the_same_rows(request, browser, pixels, dip, folder):
    tab = request.getfixturevalue(browser)
    tab.set_viewport_size({"width": pixels, "height": 800})
    tab.goto(dip[0])
    assert tab.evaluate("innerWidth") == pixels
    views = [tab.evaluate(VIEW)]
    for step in [
        [("system", "epoch 7", "change")],
        [("against", "epoch 6", "change")],
        [("sort", "largest gain", "change")],
        [("group", "part 1", "change")],
        [("search", "e", "input"), ("search", "er ", "input")],  # typing is one step
    ]:
        for event in step:
            tab.evaluate(SET.format(*event))
        views.append(tab.evaluate(VIEW))
        assert views[-1] not in views[:-1]
    link = tab.evaluate("location.href")
    for view in views[-2::-1]:
        tab.go_back()
        expect_view(tab, view)
    tab.go_forward()
    expect_view(tab, views[1])

    tab.evaluate("document.getElementById('more').click()")
    longer = tab.evaluate(VIEW)
    assert len(longer) == len(views[1]) + 100
    tab.reload()
    expect_view(tab, longer)
    elsewhere = (folder / "saved.html").as_uri()
    tab.goto(elsewhere)
    tab.go_back()
    expect_view(tab, longer)

    tab.goto(elsewhere)
    tab.goto(link)
    expect_view(tab, views[-1])
    assert 0 < tab.evaluate("document.getElementById('count').getBoundingClientRect().top") < 800
    tab.goto(elsewhere)


def test_a_link_says_what_this_report_lacks(page, dip):
    page.goto(dip[0] + "#system=<b>epoch+99&group=part+1")
    expect(page.get_by_role("alert")).to_contain_text('asks for system "<b>epoch 99", which')
    expect(page.locator("#group")).to_have_value("part 1")


def test_a_click_on_a_dense_curve_takes_the_nearest_point(page, width, scorer, tmp_path):
    scores = scorer.score(["a", "b"], ["a", "c"])
    page.goto(write_run(tmp_path / "r.html", [scores] * 120, None))
    for epoch in (0, 37, 38, 118):
        page.evaluate("scrollTo(0, 0)")
        box = page.locator(".point").nth(epoch).bounding_box()
        page.mouse.click(box["x"] + box["width"] / 2 + 0.4, box["y"] + box["height"] / 2 - 8)
        expect(page.locator("#system")).to_have_value(f"epoch {epoch}")


def test_a_pair_says_whose_flags_and_colours_it_shows(report):
    report.select_option("#system", "old")
    report.select_option("#against", "LT22")
    report.select_option("#flag", "repeats itself")
    assert listed(report) == [4] and report.locator(".example .flag").count() == 1
    expect(report.locator("dt:text-is('LT22') + dd .flag")).to_have_text("repeats itself")
    expect(report.locator("dd:has(> .reference)")).to_contain_text("coloured against old")


def test_the_bold_figure_is_the_one_that_is_sorted_by(report):
    report.select_option("#system", "old")
    report.select_option("#against", "LT22")
    for order, bold in {
        "highest precision": r"precision\s1\.",
        "lowest recall": r"recall\s0\.",
        "largest gain": r"F1 \+0\.",
        "example": "example 1",
    }.items():
        report.select_option("#sort", order)
        expect(report.locator(".example").first.locator(".headline")).to_have_text(re.compile(bold))
    expect(report.locator(".example header").first).to_contain_text("gap in F1")


def test_ids_sort_naturally_and_are_found_and_marked(page, scorer, tmp_path):
    ids, texts = ["doc10", "doc9", "doc100"], ["unbelievably slow", "a river", "a bridge"]
    write_report(tmp_path / "r.html", {"a": scorer.score(texts, ["a"] * 3, ids=ids)}, scorer)
    page.goto((tmp_path / "r.html").as_uri() + "#sort=example")
    expect(page.locator(".label")).to_have_text(["doc9", "doc10", "doc100"])
    page.fill("#search", "DOC10")
    expect(page.locator(".label .found")).to_have_text(["doc10", "doc10"])
    page.fill("#search", "ably sl")  # over two coloured tokens
    assert "".join(page.locator(".found").all_text_contents()) == "ably sl"


def test_colouring_keeps_every_character_and_marks_unknown_tokens(page, scorer, tmp_path):
    texts = ["เขาไปที่นี่", "می\u200cخواهم بروم\u200c", "\ufeffCafe\u0301  ﬁne…\n\nthe river 😀"]
    write_report(tmp_path / "r.html", {"a": scorer.score(texts, texts)}, scorer)
    page.goto((tmp_path / "r.html").as_uri() + "#sort=example")
    for side in ("prediction", "reference"):
        assert page.locator(f".text.{side}:has(mark)").all_text_contents() == texts
    expect(page.locator(".example").last.locator(".unknown")).to_have_text(["😀", "😀"])


def test_the_gap_to_the_best_and_its_star_are_in_view(page, width, dip, folder):
    for address, gap in [(dip[0], "*"), ((folder / "saved.html").as_uri(), "-0.")]:
        page.goto(address)
        expect(page.locator("#ranking thead th").nth(2)).to_have_text("vs best")
        box = page.locator("#ranking td:nth-child(3)", has_text=gap).first.bounding_box()
        assert box["x"] + box["width"] <= width - 16


FACT, MADE_UP = "The council closed the old bridge on Monday.", "Nine doctors opened an airport."
ARTICLE = f"It rained for a week. {FACT} Ferries run every hour. Repairs begin in May."
FAILURES = {
    "repeats itself": "The bridge is closed. " * 4,
    "copies the source": f"Sure! {ARTICLE}",
    "wrong language": "Die alte Brücke wurde am Montag von der Stadt geschlossen.",
}


@pytest.fixture(scope="module")
def supported(tmp_path_factory):
    """Two epochs. In the second, example 2 gains a sentence that its source does not support."""
    scorer = Scorer(SMALL, support=SMALL_NLI, entailment=SMALL_NLI)
    refs = ["The town has shut its bridge because of the rain."] * 5
    epochs = [
        scorer.score([FACT, second, *FAILURES.values()], refs, sources=[ARTICLE] * 5)
        for second in (FACT, f"{FACT} {MADE_UP}")
    ]
    return write_run(tmp_path_factory.mktemp("support") / "r.html", epochs, scorer), epochs


def test_each_sign_of_failure_is_a_filter_and_a_column(page, supported):
    page.goto(supported[0])
    expect(page.locator("#warnings")).to_contain_text("Warning: 1 of 5 predictions repeat")
    for row, flag in enumerate(FAILURES, 3):
        page.select_option("#flag", flag)
        assert listed(page) == [row]
        column = page.locator("#summary thead th").all_text_contents().index(flag)
        expect(page.locator("#summary tbody:visible tr > *").nth(column)).to_have_text("20.0%")


def test_support_is_charted_sorted_by_and_shown_with_its_evidence(page, width, supported):
    address, (before, after) = supported
    page.goto(address)
    for measure in ("Support", "Checked F1"):
        expect(page.get_by_text(f"{measure} is not BERTScore").first).to_be_visible()
    page.select_option("#measure", "support")
    page.select_option("#system", "epoch 0")
    expect(page.get_by_role("heading", name="support during training")).to_be_visible()
    expect(page.locator("#histogram")).to_contain_text("support")
    assert listed(page) == (before.support.argsort(stable=True) + 1).tolist()
    page.get_by_role("button", name=f"epoch 1: {after.mean('support'):.4f}").click()
    page.reload()
    expect(page.locator("#count")).to_contain_text("1 are worse and 0 better")
    first = page.locator(".example").first
    gap = after.support[1].item() - before.support[1].item()
    expect(first.locator(".headline")).to_have_text(f"support {gap:.4f}")
    assert "".join(first.locator(".unsupported").all_text_contents()) == MADE_UP
    evidence = after.claims[1][1]["evidence"]
    expect(first.locator(".claim.weak .text")).to_have_text([MADE_UP, *evidence])
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.select_option("#flag", "repeats itself")
    expect(page.locator(".claim")).to_have_count(2)  # the looped sentence, once for each epoch


def test_each_unsupported_sentence_is_marked_in_its_place_shown_and_flagged(page, tmp_path):
    scorer, claim = Scorer(SMALL, support=SMALL_NLI), "Ferries run at night."
    denial = f"It is not true that {claim[0].lower()}{claim[1:]}"
    made_up = [MADE_UP, "Wolves ate the harvest.", "A comet hit Peru.", "The king sold his horse."]
    preds = [
        f"{denial} {claim}",
        f"{FACT} {' '.join(made_up)}",
        FACT,
        f"# Ferries run at night\n1. {FACT}\n2. Ferries **run** at night.",
    ]
    scores = scorer.score(preds, [FACT] * 4, sources=[f"{FACT} {denial}"] * 4)
    assert [each["support"] < 0.5 for each in scores.claims[0]] == [False, True]
    write_report(tmp_path / "r.html", {"a": scores}, scorer)
    page.goto((tmp_path / "r.html").as_uri() + "#sort=example")
    cards = page.locator(".example").all()
    marked = ["".join(card.locator(".unsupported").all_text_contents()) for card in cards]
    assert marked == [claim, " ".join(made_up), "", "Ferries **run** at night."]
    expect(cards[1].locator(".claim.weak:visible")).to_have_count(4)
    page.select_option("#flag", "unsupported sentence")
    assert listed(page) == [1, 2, 4]


def test_group_names_are_not_broken_inside_words(page, width, scorer, tmp_path):
    groups = ["Telecommunications", "international entertainment news", "x" * 200]
    write_report(tmp_path / "r.html", {"a": scorer.score([*"abc"], [*"abd"], groups=groups)}, None)
    page.goto((tmp_path / "r.html").as_uri())
    broken = """(names) => names.flatMap((name) => [...name.textContent.matchAll(/\\S+/g)]
      .filter(({ 0: word, index }) => {
        const range = new Range();
        range.setStart(name.firstChild, index);
        range.setEnd(name.firstChild, index + word.length);
        return range.getClientRects().length > 1;
      }).map(([word]) => word))"""
    assert page.locator("#summary tbody th > *, .group").evaluate_all(broken) == groups[2:] * 2
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_histogram_says_how_many_epochs_it_draws(page, dip):
    page.goto(dip[0])
    page.select_option("#system", label="all")
    drawn = page.locator("#legend span").all_text_contents()
    assert drawn[0].endswith("epoch 0") and drawn[-1].endswith("epoch 9")
    expect(page.locator("#legend")).to_contain_text(f"Drawn are {len(drawn)} of 10 epochs")
    page.select_option("#system", "epoch 3")
    expect(page.locator("#legend")).to_have_text("\u25a0 epoch 3")


def test_a_page_without_colours_says_how_to_get_them(page, folder):
    for name, count in {"saved.html": 1, "texts.html": 0}.items():
        page.goto((folder / name).as_uri())
        expect(page.get_by_text("run the command again with --model")).to_have_count(count)


@pytest.mark.parametrize("has_ids", [False, True])
def test_numbers_that_are_not_the_data_sets_rows_say_so(page, scorer, tmp_path, has_ids):
    scores = scorer.score(sentences(12, 0), sentences(12, 1), ids=range(12) if has_ids else None)
    shuffled = [scores.select(random.Random(seed).sample(range(12), 12)) for seed in (0, 1)]
    save_run(tmp_path, shuffled, scorer)
    assert main(["compare", str(tmp_path), "--report", str(tmp_path / "r.html")]) == 0
    page.goto((tmp_path / "r.html").as_uri())
    expect(page.get_by_text("numbers are not the data set's rows")).to_have_count(int(not has_ids))
    expect(page.get_by_text("the order in which they were scored")).to_have_count(0)


def test_search_ignores_vowel_marks_and_invisible_characters(page, scorer, tmp_path):
    texts = ["كَتَبَ الوَلَدُ", "كتـــب", "a bri\xadd\u200bge\u2060", "می\u200cخواهم", "שָׁלוֹם"]
    write_report(tmp_path / "r.html", {"a": scorer.score(texts, ["x"] * 5)}, scorer)
    page.goto((tmp_path / "r.html").as_uri() + "#sort=example")
    for query, rows in {
        "كتب": [1, 2],
        "كُتُب": [1, 2],
        "\u200fbridge": [3],
        "میخواهم": [4],
        "שלום": [5],
        "الولد": [1],
    }.items():
        page.fill("#search", query)
        assert listed(page) == rows
    assert "".join(page.locator(".found").all_text_contents()) == "الوَلَدُ"
