"""Whether an encoder of the catalog knows the language of the references."""

from collections import Counter
from collections.abc import Sequence

from torchbertscore.catalog import models
from torchbertscore.text.language import Guess, guess_other_than, is_plainly_english, script_of

References = Sequence[Sequence[str]]  # for each example

_SAMPLE = 16  # references


class LanguageCheck:
    """Refuses a language that a setting's default model does not know.

    It judges only the first references, so that it never ends a run late. It holds no text.
    """

    def __init__(self, model: str, setting: str = "model") -> None:
        self._model, self._setting = model, setting
        self._guesses: list[Guess | None] = []

    def __call__(self, references: References) -> None:
        if len(self._guesses) >= _SAMPLE:
            return
        guesses = self._guesses + _guesses(self._model, references)
        if lang := _language_of_most(guesses):
            raise ValueError(
                f"the references seem to be in {lang!r}, and the default for `{self._setting}`, "
                f"{self._model}, does not know that language; {_remedy(lang)}. To use that model "
                f"anyway, name it: {self._setting}={self._model!r}"
            )
        self._guesses = guesses


def language_warning(model: str, references: References) -> str | None:
    """What to say if the references are in a language that this encoder does not know."""
    if lang := _language_of_most(_guesses(model, references)):
        return (
            f"the references seem to be in {lang!r}, which {model} does not know, so its scores "
            f"mean little; {_remedy(lang, ' and no model')}"
        )
    return None


def _remedy(lang: str, also: str = "") -> str:
    if lang in models.unread_languages():
        return models.NO_DEFAULT
    return f"pass lang={lang!r}{also} (or the right code, if that guess is wrong)"


def _guesses(model: str, references: References) -> list[Guess | None]:
    """For each of a sample of references, its language if the model does not know that."""
    step = max(1, len(references) // _SAMPLE)
    sample = [t for t in dict.fromkeys(texts[0] for texts in references[::step]) if t.strip()]
    is_english = 2 * sum(map(is_plainly_english, sample)) >= len(sample)
    if is_english and models.only_language_of(model) == "en":  # py3langid takes a second to load
        return [None] * len(sample)
    return [_guess(model, text) for text in sample]


def _guess(model: str, text: str) -> Guess | None:
    if lang := models.language_written_in(script_of(text)):
        return Guess(lang, is_certain=True) if models.lacks_script(model, lang) else None
    known = models.only_language_of(model)
    return guess_other_than(known, text) if known else None


def _language_of_most(guesses: Sequence[Guess | None]) -> str | None:
    """The commonest language, if most texts have a guess and a quarter have a certain one."""
    found = [guess for guess in guesses if guess]
    certain = Counter(guess.language for guess in found if guess.is_certain)
    if 2 * len(found) > len(guesses) and 4 * certain.total() >= len(guesses):
        return certain.most_common(1)[0][0]
    return None
