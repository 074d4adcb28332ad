from torchbertscore.inputs import check_examples
from torchbertscore.metric.loops import Place, Sharding
from torchbertscore.metric.merging import merge
from torchbertscore.metric.state import Batch


def merged(*ranks, keeps_order=True):
    """Each rank is its number in the sampler, its predictions and its references."""
    batches = []
    for holder, (rank, preds, refs) in enumerate(ranks):
        place = Place(
            0, 0, 1, 5, Sharding(rank, 2, size=5, samples=3, batch_size=3, keeps_order=keeps_order)
        )
        batches.append((holder, Batch(check_examples(list(preds), list(refs)), place)))
    examples, warnings = merge(batches, is_shared=True)
    return "".join(examples.predictions), list(warnings)


def test_replicas_that_saw_the_same_samples_count_once():
    first, second = (0, "ace", "ACE"), (1, "bda", "BDA")
    assert merged(first, first, second, second) == ("abcde", [])


def test_equal_text_is_no_sign_of_padding():
    assert merged((0, "aaa", "AAA"), (1, "aaa", "AAA")) == ("aaaaa", [])


def test_padding_is_found_in_a_reordered_batch_also_if_its_prediction_was_sampled_anew():
    assert merged((0, "eca", "ECA"), (1, "xdb", "ADB")) == ("edcba", [])


def test_padding_that_cannot_be_told_from_a_real_example_gives_a_warning():
    assert merged((0, "eca", "ECA"), (1, "xdb", "AAB"))[1] == ["padding"]


def test_ranks_with_other_predictions_are_no_replicas():
    first, second = (0, "ace", "ACE"), (1, "bda", "BDA")
    assert merged(first, (0, "vxz", "ACE"), second, (1, "wyv", "BDA")) == ("abcdevwxyz", [])


def test_the_last_example_is_the_padding_only_if_the_order_or_the_texts_say_so():
    ranks = (0, "abe", "ABE"), (1, "dba", "DBA")
    assert merged(*ranks) == ("adbbe", [])
    assert merged(*ranks, keeps_order=False) == ("adbbea", ["padding"])
    assert merged((0, "ace", "AAA"), (1, "bda", "AAA"), keeps_order=False) == ("abcde", [])


def test_nothing_is_dropped_if_no_example_repeats_the_first_batch():
    assert merged((0, "ace", "ACE"), (1, "bdf", "BDF")) == ("abcdef", ["padding"])
