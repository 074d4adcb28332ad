"""How long a report of 10,000 rows takes to open in Chromium: python -m benchmarks.report"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.data import DEFAULT_FOLDER, read_rows
from torchbertscore import Scorer
from torchbertscore.report import write_report

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER / "wmt16-da.jsonl")
    args = parser.parse_args()
    rows, scorer = 10 * read_rows(args.data, 1000), Scorer(args.model)
    preds, refs = (
        [f"{row[side]} {number}" for number, row in enumerate(rows)]
        for side in ("prediction", "reference")
    )
    scores = scorer.score(preds, refs, groups=[row["pair"] for row in rows])
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        write_report(path := Path(folder, "report.html"), {"system": scores}, scorer)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page()
        page.route("**/*", lambda r: r.continue_() if r.request.url[:5] == "file:" else r.abort())
        for _ in range(3):
            page.goto("about:blank")
            start = time.perf_counter()
            page.goto(path.as_uri())
            page.wait_for_selector(".example")
            print(f"{len(scores):,} rows open in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
