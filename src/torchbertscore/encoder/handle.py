"""The encoder that scoring holds: loaded on first use, with its fallbacks."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from torchbertscore.encoder.building import Output, Recipe
from torchbertscore.encoder.device import Plan, plan_for, release_memory
from torchbertscore.encoder.encoder import Embeds
from torchbertscore.encoder.encoder import Encoder as Network
from torchbertscore.encoder.isolation import isolated
from torchbertscore.encoder.model_files import ModelFiles
from torchbertscore.encoder.precision.dtypes import NLI_BOUNDS
from torchbertscore.encoder.sharing import shared_encoder
from torchbertscore.encoder.spans import Span
from torchbertscore.text.tokenizer import Ids


class Encoder:
    """Turns token ids into unit-length embeddings on one device. It loads on first use."""

    def __init__(
        self, plan: Plan, layers: int, load: Callable[[Plan], Embeds], offload: bool, name: str
    ) -> None:
        self.plan = plan  # how it runs, or until it is loaded, how it is meant to
        self.layers = layers  # how many layers' embeddings each token gets
        self.name = name  # for messages
        self._load, self._offloads = load, offload
        self._network: Embeds | None = None
        self._fallbacks: dict[Plan, Encoder] = {}
        self._is_given = False
        self._keepers = 0
        self._lock = threading.Lock()

    @classmethod
    def of(
        cls,
        files: ModelFiles,
        num_layers: int,
        output: Output,
        dtype: str,
        device: tuple[torch.device, str],
        offload: bool,
        name: str = "the encoder",
    ) -> "Encoder":
        family = files.family
        if output == "labels":
            family = replace(family, measured=family.measured.intersection(NLI_BOUNDS))
            dtype = dtype if dtype in ("float32", "fastest") else "auto"
        plan = plan_for(device, dtype, family, files.config, files.runs_own_code)
        recipe = Recipe(files, num_layers, output, plan)
        return cls(
            plan, recipe.layers, lambda p: shared_encoder(replace(recipe, plan=p)), offload, name
        )

    @classmethod
    def given(cls, network: Embeds) -> "Encoder":
        encoder = cls(Plan(network.device), network.layers, lambda _: network, False, "the model")
        encoder._is_given = True
        return encoder

    @property
    def device(self) -> torch.device:
        return self.plan.device

    @property
    def causal(self) -> bool:
        return self.load().causal

    @property
    def is_loaded(self) -> bool:
        return self._network is not None or any(e.is_loaded for e in self._fallbacks.values())

    def load(self) -> Embeds:
        if self._network is None:
            self._network = self._load(self.plan)
            if isinstance(self._network, Network):
                self.plan = self._network.plan
        return self._network

    @property
    def network(self) -> Embeds:
        return self.load()

    def embed(self, texts: Sequence[Ids], batch_tokens: int) -> list[Span]:
        return self.load().embed(texts, batch_tokens)

    @contextmanager
    def running(self) -> Iterator[None]:
        network = self.load()
        with isolated(self.device), network.resident(self._offloads and not self._keepers):
            yield

    @contextmanager
    def keep_weights(self) -> Iterator[None]:
        with self._lock:
            self._keepers += 1
        try:
            yield
        finally:
            with self._lock:
                self._keepers -= 1
                if self._offloads and not self._keepers:
                    self.offload()

    def offload(self) -> None:
        if isinstance(self._network, Network):
            self._network.offload()

    def free_memory(self) -> None:
        release_memory(self.device)

    def in_float32(self) -> "Encoder":
        return self._fallback(self.plan.in_float32("a lower dtype overflowed"))

    def on_cpu(self) -> "Encoder":
        if not self.plan.is_accelerated:
            return self
        self.offload()
        self.free_memory()
        return self._fallback(self.plan.on_cpu(f"{self.device} was full"))

    def _fallback(self, plan: Plan) -> "Encoder":
        if self._is_given or plan == self.plan:
            return self
        plan = replace(plan, faults=())
        fallback = Encoder(plan, self.layers, self._load, self._offloads, self.name)
        return self._fallbacks.setdefault(plan, fallback)

    @property
    def faults(self) -> list[str]:
        faults = list(self.plan.faults)
        if self.plan.is_accelerated and not all(plan.is_accelerated for plan in self._fallbacks):
            faults.append(f"the weights did not fit on {self.device}")
        return faults

    @property
    def fault_warning(self) -> str | None:
        if not self.plan.faults:
            return None
        return (
            f"{self.name} failed its check at load: {'; then '.join(self.plan.faults)}. It has "
            f"stepped down to {self.plan.summary}, which is right but slower. "
            "`torchbertscore check` gives the details for a bug report"
        )
