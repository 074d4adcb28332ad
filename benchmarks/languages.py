"""Which languages need another default encoder: python -m benchmarks languages [LANG ...]

The texts are CLDR's names of languages, places and currencies, and the translations in the system's
gettext catalogs. With no argument, it lists each language with at least 5% of its characters
unknown to multilingual BERT. For each LANG, it counts how often F1 ranks a related text above a
random one. Two texts are related if their English originals share many words.
"""

import argparse
import gettext
import random
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from babel import localedata
from transformers import AutoTokenizer

from torchbertscore import BERTScoreWarning, Scorer

MULTILINGUAL_BERT = "google-bert/bert-base-multilingual-cased"
ENCODERS = [
    MULTILINGUAL_BERT,
    "FacebookAI/xlm-roberta-base",
    "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli",
]
Translations = dict[str, str]  # by their English original


def read_translations(locales: Path) -> dict[str, Translations]:
    found: dict[str, Translations] = defaultdict(dict)
    english = localedata.load("en")
    for lang in filter(str.isalpha, localedata.locale_identifiers()):
        own = localedata.load(lang, merge_inherited=False)
        for table in ("languages", "territories", "currency_names"):
            names = own.get(table, {}).items()
            found[lang] |= {english[table].get(key, key): name for key, name in names}
    for path in sorted(locales.glob("*/LC_MESSAGES/*.mo")):
        if (lang := path.parts[-3]).isalpha() and "639" not in path.name:  # that is mostly names
            with suppress(ValueError, IndexError), path.open("rb") as file:
                messages = vars(gettext.GNUTranslations(file))["_catalog"].items()
                found[lang] |= {k: v for k, v in messages if isinstance(k, str) and _is_plain(k, v)}
    return {lang: found[lang] for lang in sorted(found) if len(found[lang]) >= 20}


def _is_plain(original: str, translation: str) -> bool:
    is_translated = original not in translation and not re.search("[%{<_\n]", translation)
    return is_translated and len(original) < 80


def list_unknown(translations: dict[str, Translations]) -> None:
    tokenizers = [AutoTokenizer.from_pretrained(name) for name in ENCODERS]
    print("lang, then the share of characters unknown to", *ENCODERS)
    for lang, texts in translations.items():
        sample = random.Random(0).sample(sorted(texts.values()), min(300, len(texts)))
        shares = [_unknown_share(tokenizer, sample) for tokenizer in tokenizers]
        if shares[0] >= 0.05:
            print(lang, *(f"{share:.2f}" for share in shares))


def _unknown_share(tokenizer: AutoTokenizer, texts: Iterable[str]) -> float:
    text = unicodedata.normalize("NFC", " ".join(texts))
    found = tokenizer(text, return_offsets_mapping=True, verbose=False)
    spans = zip(found["input_ids"], found["offset_mapping"], strict=True)
    unknown = {k for token, span in spans if token == tokenizer.unk_token_id for k in range(*span)}
    return sum(not text[k].isspace() for k in unknown) / len("".join(text.split()))


def triples(texts: Translations) -> Iterator[tuple[str, str, str]]:
    """A text, a related one and a random one."""
    rng, originals = random.Random(0), sorted(texts)
    words = {original: set(original.lower().split()) for original in originals}
    for original in rng.sample(originals, len(originals)):
        own = words[original]
        related = [o for o in originals if 1 / 3 <= len(own & words[o]) / len(own | words[o]) < 1]
        if related := [o for o in related if texts[o] != texts[original]]:
            unrelated = rng.choice([o for o in originals if not own & words[o]])
            yield texts[original], texts[rng.choice(related)], texts[unrelated]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("langs", nargs="*")
    parser.add_argument("--locales", type=Path, default=Path("/usr/share/locale"))
    parser.add_argument("--rows", type=int, default=40)
    args = parser.parse_args()
    warnings.simplefilter("ignore", BERTScoreWarning)
    translations = read_translations(args.locales)
    if not args.langs:
        return list_unknown(translations)
    print("lang, rows, then for each encoder: how often the related text wins, and the random F1")
    bert = Scorer(MULTILINGUAL_BERT)
    for lang in args.langs:
        sample = [t for _, t in zip(range(args.rows), triples(translations[lang]), strict=False)]
        texts, related, unrelated = map(list, zip(*sample, strict=True))
        line = [lang, str(len(sample))]
        for scorer in (bert, default := Scorer(lang=lang)):
            near, far = (scorer.score(others, texts).f1 for others in (related, unrelated))
            line.append(f"{int((near > far + 1e-5).sum())} {far.mean():.2f}")
        print(*line, default.settings.model, sep=" | ", flush=True)
    return None


if __name__ == "__main__":
    main()
