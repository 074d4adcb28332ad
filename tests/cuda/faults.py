"""Faults to plant in a GPU's kernels. `faults.py FAULT ARGUMENTS` runs a command with one."""

import sys

import pytest
import torch
import torch.nn.functional as F

from tests.internals import encoder as internals


def long_attention(patch):
    """The variable-length kernel sees only a text's first 64 keys."""

    def first_keys(result, q, k, v, pack, rule):
        for start, length in zip(pack.offsets.tolist(), pack.lengths, strict=False):
            rows, keys = slice(start, start + length), slice(start, start + min(length, 64))
            parts = (x.transpose(0, 1) for x in (q[rows], k[keys], v[keys]))
            result[rows] = F.scaled_dot_product_attention(*parts).transpose(0, 1)
        return result

    internals.spoil_variable_length_attention(patch, first_keys)


def _wrong_when_wide(result, x, *_):
    return result * 1.2 if x.shape[-1] > 800 else result


def wide_half_product(patch):
    internals.spoil_on_gpu(patch, torch, "mm", _wrong_when_wide)


def every_wide_product(patch):
    wide_half_product(patch)
    internals.spoil_on_gpu(patch, F, "linear", _wrong_when_wide)


def raising_kernel(patch):
    def no_image(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    internals.spoil_variable_length_attention(patch, no_image)


def nan_kernel(patch):
    def nan_in_large_packs(result, *_):
        return result * torch.nan if len(result) > 100 else result

    internals.spoil_on_gpu(patch, torch, "mm", nan_in_large_packs)


def packed_attention(patch):
    internals.spoil_packed_attention(patch, lambda result, *_: result.roll(1, 0))


def flushed_denormals(patch):
    """As on AMD's MI200. Nearly all low parts of paired weights are denormal."""
    right, smallest = torch.mm, torch.finfo(torch.float16).tiny

    def flushing(*factors, **options):
        return right(*(x.masked_fill(x.abs() < smallest, 0) for x in factors), **options)

    patch.setattr(torch, "mm", flushing)


if __name__ == "__main__":
    globals()[sys.argv[1]](pytest.MonkeyPatch())
    sys.exit(internals.run_command(sys.argv[2:]))
