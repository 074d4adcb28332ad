import shutil
import socket
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import ROOT, free_port, sentences, start, stop
from torchbertscore import Scorer
from torchbertscore.analysis.ranking import rank_systems
from torchbertscore.analysis.report import write_report

pytestmark = pytest.mark.browser
HOSTILE = "<script>document.title='x'</script><img src=x> $x$ 今天"
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def page():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=path, args=FLAGS).new_page()
        local = ("file:", "http://127.0.0.1", "data:", "blob:")
        page.route(
            "**/*", lambda r: r.continue_() if r.request.url.startswith(local) else r.abort()
        )
        yield page


def test_the_report_sorts_searches_and_keeps_text_as_text(page, tmp_path):
    scorer, refs = Scorer("distilbert/distilgpt2", num_layers=1), sentences(120, 0)
    systems = {
        "<b>one</b>": scorer.score([HOSTILE, *sentences(119, 1)], refs, groups="<u>g</u>"),
        "two": scorer.score(refs, refs, groups="<u>g</u>"),
    }
    write_report(tmp_path / "r.html", systems, scorer, rank_systems(systems, "f1", 0.95))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "r.html").as_uri())
    rows = page.locator("#examples tbody tr")
    expect(rows).to_have_count(200)
    expect(rows.first).to_contain_text(f"{systems['<b>one</b>'].f1.min():.4f}")
    page.click("#more")
    expect(rows).to_have_count(240)
    page.get_by_role("button", name="F1").click()
    expect(rows.first).to_contain_text("1.0000")
    page.fill("#search", "<SCRIPT>")
    expect(rows).to_have_count(1)
    expect(rows.first).to_contain_text(HOSTILE)
    assert page.title() == "BERTScore report" and len(requests) == 1
    assert page.locator("img, u, td b").count() == 0


def test_the_playground_scores_a_pair(page, tmp_path):
    port = free_port()
    server = start(ROOT / "examples" / "playground.py", "--port", port, cwd=tmp_path)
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
    finally:
        stop(server)
