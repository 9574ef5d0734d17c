"""Run a user's code without leaving a trace on the model, or on the random generators."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from nhl_lightning.probe.backends import plain_backends
from nhl_lightning.probe.snapshot import Snapshot


@contextmanager
def undisturbed(modules: list[nn.Module], devices: Iterable[torch.device]) -> Iterator[None]:
    """Evaluate eagerly, in eval mode and full precision, and restore everything afterwards."""
    # `plain_backends` goes first, since it keeps other threads' measurements out.
    with plain_backends(), untracked(), forked_generators(devices):
        snapshot, modes = Snapshot.of_modules(modules), [module.training for module in modules]
        try:
            for module in modules:
                _set_training(module, False)
            yield
        finally:
            for module, training in zip(modules, modes, strict=True):
                _set_training(module, training)
            snapshot.restore()


@contextmanager
def forked_generators(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Put back the global generators of torch, NumPy and Python afterwards."""
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    others = {d: torch.get_device_module(d) for d in devices if d.type not in ("cpu", "meta")}
    states = {device: backend.get_rng_state(device) for device, backend in others.items()}
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        for device, state in states.items():
            # Setting a CUDA generator, even to its own state, reseeds cuDNN's dropout.
            if not others[device].get_rng_state(device).equal(state):
                others[device].set_rng_state(state, device)


@contextmanager
def untracked() -> Iterator[None]:
    """Without gradients, and outside inference mode, so that the tensors made can be kept."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _set_training(module: nn.Module, training: bool) -> None:
    """Not `eval()`: users override `train`, and `train()` would thaw a frozen BatchNorm."""
    if "training" in vars(module):
        vars(module)["training"] = training
    else:
        # Scripted and compiled modules keep the flag outside their own attributes.
        module.training = training
