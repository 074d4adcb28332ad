import pytest

from tests.internals.text import stretches_of


@pytest.mark.parametrize(
    ("pieces", "stretches"),
    [
        (["a", " river", " bank"], ["a", "  river", "\nbank"]),
        (["caf", "\xe9", " au"], ["caf", "e\u0301", " au"]),
        ([" resume", " f", "ine", "..."], ["Résumé", "", " ﬁne", "…"]),
        (["今", "", "天"], ["今\u200c", "", "天"]),
        ([' "', "so", '"', " it", " is"], ["", "``so", "", "'' it", " is"]),
    ],
)
def test_each_piece_finds_its_stretch_whatever_the_tokenizer_changed(pieces, stretches):
    assert stretches_of("".join(stretches), pieces) == stretches
