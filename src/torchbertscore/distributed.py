"""Ranks: gathering, sharing out the work, and failing together."""

import builtins
import heapq
import os
import pickle
import traceback
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
GatherFn = Callable[..., Iterable[Tensor]]


@dataclass(frozen=True)
class Ranks:
    """The processes that score together. The default is this process alone."""

    rank: int = 0
    size: int = 1  # how many split the work
    gather_fn: GatherFn | None = None
    group: Any = None
    device: torch.device | None = None  # where the collectives' tensors live

    @classmethod
    def of(
        cls, device: torch.device, group: Any = None, gather_fn: GatherFn | None = None
    ) -> "Ranks":
        """The ranks of a process group, or those that a torchmetrics `dist_sync_fn` reaches."""
        if gather_fn is not None:
            # Only the function knows who takes part, so each rank looks for its own ticket.
            ticket = uuid.uuid4().bytes
            tickets = cls(0, 1, gather_fn, group, device).gather(lambda: ticket)
            if len(set(tickets)) < len(tickets):  # a stand-in that repeats this process
                return cls(0, 1, gather_fn, group, device)
            return cls(tickets.index(ticket), len(tickets), gather_fn, group, device)
        if dist.get_rank(group) < 0:  # not a member of the group
            return cls()
        device = _device_of(group, device)
        return cls(dist.get_rank(group), dist.get_world_size(group), _all_gather, group, device)

    @property
    def is_process_group(self) -> bool:
        return self.gather_fn is _all_gather

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on each rank and return all results. If it fails on one, raise on all."""
        if self.gather_fn is None:
            return [work()]
        failure = None
        try:
            payload = pickle.dumps((work(), None))
        except Exception as error:
            failure = error
            traceback.clear_frames(error.__traceback__)  # they may hold all of a full GPU
            kind = next(c for c in type(error).__mro__ if c.__module__ == "builtins")
            payload = pickle.dumps((None, (kind.__name__, f"{type(error).__name__}: {error}")))
        answers = [pickle.loads(answer) for answer in self._exchange(payload)]
        if failure is not None:
            raise failure
        for rank, (_, problem) in enumerate(answers):
            if problem is not None:
                raise _rebuild(problem[0], f"BERTScore failed on rank {rank}: {problem[1]}")
        return [result for result, _ in answers]

    def split(self, work: Callable[[], T]) -> list[T]:
        """Like `gather`, for work that was shared out: one result for each share."""
        return self.gather(work)[: self.size]

    def _exchange(self, payload: bytes) -> list[bytes]:
        assert self.gather_fn is not None
        # gloo writes its results from a thread of its own, which inference tensors refuse.
        with torch.inference_mode(False):
            size = torch.tensor([len(payload)], device=self.device)
            sizes = [int(other) for other in self.gather_fn(size, group=self.group)]
            padded = torch.frombuffer(bytearray(payload.ljust(max(sizes))), dtype=torch.uint8)
            parts = self.gather_fn(padded.to(self.device), group=self.group)
            return [p.cpu().numpy()[:n].tobytes() for p, n in zip(parts, sizes, strict=True)]


def _all_gather(tensor: Tensor, group: Any) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    try:
        dist.all_gather(parts, tensor, group=group)
    except RuntimeError as error:
        raise RuntimeError(
            "BERTScore could not reach the other ranks. Every rank must call compute(), also one "
            f"that has no examples; to score one rank alone, pass sync_on_compute=False. {error}"
        ) from error
    return parts


def own_gpu() -> torch.device:
    """This process's GPU, for encoders and collectives alike. Asking starts no GPU."""
    group = dist.group.WORLD if dist.is_available() else None
    bound: torch.device | None = getattr(group, "bound_device_id", None)
    if bound is not None and bound.type == "cuda":
        return bound
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    # Every new thread and process begins on GPU 0, so there the launcher's variable decides.
    local_rank = max(0, int(os.getenv("LOCAL_RANK", 0)))
    return torch.device("cuda", current or local_rank % max(1, torch.cuda.device_count()))


def _device_of(group: Any, home: torch.device) -> torch.device:
    """Where the group's collectives run, which need not be where the encoder does."""
    backends = dist.get_backend_config(group)  # such as "cpu:gloo,cuda:nccl"
    if "cpu:" in backends:
        return torch.device("cpu")
    bound: torch.device | None = getattr(group or dist.group.WORLD, "bound_device_id", None)
    if bound is None and "cuda:" in backends and home.type != "cuda":
        return own_gpu()
    return bound or home


def _rebuild(kind: str, message: str) -> Exception:
    try:
        error: Exception = getattr(builtins, kind)(message)
    except TypeError:  # a few, such as UnicodeDecodeError, need more than a message
        return RuntimeError(message)
    return error


def share(references: Sequence[tuple[str, ...]], rank: int, size: int) -> list[int]:
    """This rank's examples: longest first, with those of the same references side by side.

    The split depends on the references alone, not on their order or on the predictions, so each
    rank meets the same ones every epoch. Bytes stand in for tokens, so that no rank has to
    tokenize another's text.
    """
    rows_by_text: dict[tuple[str, ...], list[int]] = {}
    for row, texts in enumerate(references):
        rows_by_text.setdefault(texts, []).append(row)
    most = max(64, len(references) // (4 * size))  # a very common reference is split after all
    lots = []
    for texts, rows in rows_by_text.items():
        length = 1 + sum(len(text.encode(errors="replace")) for text in texts) / len(texts)
        for start in range(0, len(rows), most):
            lot = rows[start : start + most]
            # Predictions are embedded every epoch and references once, so they count for more.
            lots.append((length * (len(lot) + len(texts) / 8), length, texts, lot))
    loads = [(0.0, other) for other in range(size)]
    mine = []
    for cost, length, texts, lot in sorted(lots, reverse=True):
        load, lightest = loads[0]
        heapq.heapreplace(loads, (load + cost, lightest))
        if lightest == rank:
            mine.append((-length, texts, lot))
    return [row for *_, lot in sorted(mine) for row in lot]
