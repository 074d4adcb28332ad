"""Whether an NLI model sees a false translation: python -m benchmarks multilingual_nli [NLI ...]

A false translation is a real one from WMT22, with one number changed or one negation added by rule.
Both are scored against the human reference, with the language's default encoder.
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.data import DEFAULT_FOLDER, read_rows
from torchbertscore import Scorer

NUMBER = re.compile(r"(?<![\dA-Za-z.,])\d+(?![\dA-Za-z])")
HAS_NEGATION = {"de": re.compile(r"\b(?:nicht|kein|nie)", re.I), "zh": re.compile("[不没未无非]")}
# "nicht" goes after an auxiliary verb and its pronoun, and "不" before a modal verb.
NEGATION = {
    "de": (
        re.compile(
            r"\b(?:ist|sind|war|waren|wird|werden|wurde|wurden|hat|haben|habe|kann|können|muss)"
            r"(?: (?:ich|er|sie|es|wir|Sie|Ihnen|sich|mich|uns))*+(?= \w)"
        ),
        r"\g<0> nicht",
    ),
    "zh": (
        re.compile("可以|需要|应该|能够|(?<=[我您你他她它们这将])[会是]"),
        r"不\g<0>",
    ),
}


def with_changed_number(text: str, reference: str, lang: str) -> str | None:
    """Change the first digit of the first number that the reference has too."""
    for found in NUMBER.finditer(text):
        if found[0] in NUMBER.findall(reference):
            digit = (int(found[0][0]) + 2) % 9 + 1
            return f"{text[: found.start()]}{digit}{text[found.start() + 1 :]}"
    return None


def with_negation(text: str, reference: str, lang: str) -> str | None:
    pattern, replacement = NEGATION[lang]
    if HAS_NEGATION[lang].search(text + " " + reference) or not pattern.search(text):
        return None
    return pattern.sub(replacement, text, count=1)


EDITS: dict[str, Callable[[str, str, str], str | None]] = {
    "number": with_changed_number,
    "negation": with_negation,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nli", nargs="*", default=["MoritzLaurer/mDeBERTa-v3-base-mnli-xnli"])
    parser.add_argument("--data", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--rows", type=int, default=50, help="at most, for each language and edit")
    args = parser.parse_args()
    rows = read_rows(args.data / "multilingual.jsonl")
    print(
        "nli, lang, edit, rows | real one wins by: NLI, checked F1, F1 | contradicted: real, false"
    )
    for nli in args.nli:
        for lang in NEGATION:
            scorer = Scorer(lang=lang, entailment=nli)
            pairs = [(row["prediction"], row["reference"]) for row in rows if row["lang"] == lang]
            for kind, edit in EDITS.items():
                cases = [(*pair, false) for pair in pairs if (false := edit(*pair, lang))]
                reals, references, falses = map(list, zip(*cases[: args.rows], strict=True))
                real, false = (scorer.score(texts, references) for texts in (reals, falses))
                counts = [
                    real.entailment - real.contradiction > false.entailment - false.contradiction,
                    real.checked_f1 > false.checked_f1,
                    real.f1 > false.f1,
                    real.is_contradicted,
                    false.is_contradicted,
                ]
                print(nli, lang, kind, len(reals), *np.sum(counts, axis=1), flush=True)


if __name__ == "__main__":
    main()
