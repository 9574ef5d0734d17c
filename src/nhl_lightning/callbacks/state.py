"""What the monitor knows about a run, and its form in a checkpoint."""

import copy
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from nhl_lightning.callbacks.weights import Weights
from nhl_lightning.ladder.ladder import Layer
from nhl_lightning.panels.history import History
from nhl_lightning.quantities.context import Baseline

#: Raise this with any change to the saved form, and convert the older forms in `from_saved`.
VERSION = 1


@dataclass
class State:
    #: The watched submodule or method, once it is found.
    path: str | None = None
    inputs: Tensor | None = None
    targets: Tensor | None = None
    #: How many inputs the probe should get: fewer than `probe_size` where rows are tokens.
    wanted: int = 0
    #: Whether the probe has all the rows that it will get.
    full: bool = False
    start_step: int = 0
    #: Kept only until the baseline is taken.
    start_weights: Weights | None = None
    baseline: Baseline | None = None
    history: History = field(default_factory=History)
    picture_step: int | None = None
    #: Each layer's [distance from its infinite-width kernel, width] at the start.
    distances: list[list[float]] = field(default_factory=list)
    #: The notices given so far, by cause.
    notices: dict[str, str] = field(default_factory=dict)

    def saved(self) -> dict[str, Any]:
        """Copied tensors and builtins only, which `torch.load(weights_only=True)` accepts."""
        plain = {item.name: getattr(self, item.name) for item in fields(self)}
        plain["history"] = asdict(self.history)
        if self.baseline is not None:
            layers = self.baseline.layers.items()
            plain["baseline"] = {
                "shapes": self.baseline.shapes,
                "layers": {n: [v.preactivations, v.activations] for n, v in layers},
                "tangent": self.baseline.tangent,
            }
        return {"version": VERSION, **_copied(plain)}

    @classmethod
    def from_saved(cls, saved: dict[str, Any], device: torch.device | None = None) -> "State":
        plain = dict(saved if device is None else move_data_to_device(saved, device))
        if (version := plain.pop("version", None)) != VERSION:
            raise ValueError(
                f"The checkpoint's monitor state has format {version}, and this release reads up "
                f"to {VERSION}. Upgrade nhl_lightning, or give the monitor another `name`."
            )
        plain["history"] = History(**plain["history"])
        if (baseline := plain["baseline"]) is not None:
            layers = {n: Layer(*values) for n, values in baseline["layers"].items()}
            plain["baseline"] = Baseline(baseline["shapes"], layers, baseline["tangent"])
        return cls(**plain)


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else copy.copy(value)
