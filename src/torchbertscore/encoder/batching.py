"""Which texts share a forward pass."""

from collections.abc import Iterator, Sequence

MAX_PADDING = 0.1  # of a padded batch


def packs(lengths: Sequence[int], batch_tokens: int) -> Iterator[list[int]]:
    """Positions, longest first, in packs of about equal size within the budget."""
    left = sum(lengths)
    order = _longest_first(lengths)
    start = 0
    while start < len(order):
        even_size = left / -(-left // batch_tokens)
        stop, size = start + 1, lengths[order[start]]
        while stop < len(order) and size < even_size:
            if size + lengths[order[stop]] > batch_tokens:
                break
            size += lengths[order[stop]]
            stop += 1
        yield order[start:stop]
        start, left = stop, left - size


def padded_batches(
    lengths: Sequence[int], batch_tokens: int, padding: float, shortest: int = 1
) -> Iterator[list[int]]:
    """Positions, longest first, in batches of which at most the fraction `padding` is padding.

    `shortest` is the length that the model itself pads every text to.
    """
    batch: list[int] = []
    real = 0
    for index in _longest_first(lengths):
        if batch:
            rows, longest = len(batch) + 1, lengths[batch[0]]
            too_large = rows * max(longest, shortest) > batch_tokens
            if too_large or real + lengths[index] < (1 - padding) * rows * longest:
                yield batch
                batch, real = [], 0
        batch.append(index)
        real += lengths[index]
    if batch:
        yield batch


def round_rows(count: int) -> int:
    """The number of rows that a CPU kernel gets in place of `count`.

    oneDNN compiles and keeps a kernel for every shape. Those small, lasting allocations fragment
    the heap, so memory would grow with the data unless the shapes are few.
    """
    step = max(16, 2 ** count.bit_length() // 64)
    return count + -count % step


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
