"""The encoder that scoring holds. It loads on first use, and brings its own fallbacks."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast
from weakref import WeakValueDictionary

import torch

from torchbertscore.encoder.building import EVERY_LAYER, Output, build
from torchbertscore.encoder.device import release_memory
from torchbertscore.encoder.families import BOUNDS, NLI_BOUNDS
from torchbertscore.encoder.isolation import isolated, undisturbed_loading
from torchbertscore.encoder.model_files import ModelFiles
from torchbertscore.encoder.network import Network
from torchbertscore.encoder.plan import Plan, plan_for
from torchbertscore.encoder.proof import proven_plan
from torchbertscore.notices import warn

# All encoders that ask for the same share one network, which is freed with the last of them.
_networks: WeakValueDictionary[Hashable, Network] = WeakValueDictionary()
_networks_lock = threading.Lock()


@dataclass(eq=False)
class Encoder:
    """Turns token ids into unit-length embeddings, on one device."""

    files: ModelFiles | None  # None for a model of the user's own
    num_layers: int
    output: Output
    plan: Plan  # how it runs, or until it is loaded, how it is meant to
    offloads: bool = False  # whether the weights leave the device after each use
    name: str = "the encoder"  # for messages
    _network: Any = field(default=None, init=False)
    _fallbacks: dict[Plan, "Encoder"] = field(default_factory=dict, init=False)
    _keepers: list[None] = field(default_factory=list, init=False)  # one for each `keep_weights`

    @classmethod
    def of(
        cls,
        files: ModelFiles,
        num_layers: int,
        output: Output,
        dtype: str,
        device: tuple[torch.device, str],  # with the reason for which it was chosen
        offload: bool,
        name: str = "the encoder",
    ) -> "Encoder":
        family = files.family
        if output == "labels":  # a dtype that the user names may not suit a classifier
            family = replace(family, measured=family.measured.intersection(NLI_BOUNDS))
            dtype = dtype if dtype in ("float32", "fastest") else "auto"
        plan = plan_for(device, dtype, family, files.config, files.runs_own_code)
        return cls(files, num_layers, output, plan, offload, name)

    @classmethod
    def given(cls, model: Any) -> "Encoder":
        """For the user's own model, which runs as it is, with nothing to fall back on.

        `model` has a `Network`'s `embed`, `resident` and `causal`, and its `device` and `layers`.
        """
        encoder = cls(None, model.layers - 1, "hidden", Plan(model.device))
        encoder._network = model
        return encoder

    @property
    def device(self) -> torch.device:
        return self.plan.device

    @property
    def layers(self) -> int:
        """How many layers' embeddings each token gets."""
        return self.num_layers + 1 if self.output in EVERY_LAYER else 1

    @property
    def is_loaded(self) -> bool:
        return self._network is not None or any(e.is_loaded for e in self._fallbacks.values())

    @property
    def network(self) -> Network:
        self.load()
        return cast(Network, self._network)

    def load(self) -> None:
        """Load the weights and prove them on the device, without leaving anything there."""
        if self._network is not None or self.files is None:
            return
        model = self.files, self.num_layers, self.output
        with _networks_lock:
            if self._network is not None:  # another thread was quicker
                return
            key = self.files.identity, self.num_layers, self.output, self.plan
            if (network := _networks.get(key)) is None:
                with undisturbed_loading():
                    network = _networks[key] = build(*model, proven_plan(*model, self.plan))
                _warn_of_dtype(self.files, network.plan)
            if network.plan != self.plan:  # an equal plan may have another scorer's reasons
                self.plan = network.plan
            self._network = network

    @contextmanager
    def running(self) -> Iterator[None]:
        """Have the weights on the device, and the trainer's global settings out of the way."""
        network = self.network
        with isolated(self.device), network.resident(self.offloads and not self._keepers):
            yield

    @contextmanager
    def keep_weights(self) -> Iterator[None]:
        """Within the block, weights that a call has uploaded stay on the device."""
        self._keepers.append(None)
        try:
            yield
        finally:
            self._keepers.pop()
            if self.offloads and not self._keepers:
                self.offload()

    def offload(self) -> None:
        if isinstance(self._network, Network):
            self._network.offload()

    def in_float32(self) -> "Encoder":
        """The fallback for texts that overflow. If there is none, it is this encoder itself."""
        return self._fallback(self.plan.in_float32("a lower dtype overflowed"))

    def on_cpu(self) -> "Encoder":
        """Leave a full device, and give the fallback. If there is none, it is this encoder."""
        if not self.plan.is_accelerated:
            return self
        self.offload()
        release_memory(self.device)
        return self._fallback(self.plan.on_cpu(f"{self.device} was full"))

    def _fallback(self, plan: Plan) -> "Encoder":
        if self.files is None or plan == self.plan:
            return self
        plan = replace(plan, faults=())
        return self._fallbacks.setdefault(plan, replace(self, plan=plan))

    @property
    def faults(self) -> list[str]:
        """Every reason so far for which work has not run as it was planned."""
        faults = list(self.plan.faults)
        if self.plan.is_accelerated and not all(plan.is_accelerated for plan in self._fallbacks):
            faults.append(f"the weights did not fit on {self.device}")
        return faults


def _warn_of_dtype(files: ModelFiles, plan: Plan) -> None:
    """Only a dtype that the user has named can give these warnings."""
    if plan.dtype == "float32":
        return
    if not plan.native:
        warn(
            f"this {plan.device.type} has no {plan.dtype} kernel, so it is emulated, which is "
            "slower than float32; encoder_dtype='fastest' picks by the hardware"
        )
    if plan.dtype not in files.family.measured:
        warn(
            f"{plan.dtype} is not known to keep F1 within {BOUNDS[plan.dtype]:g} for "
            f"{files.config.model_type} models; compare it with float32 on your data"
        )
