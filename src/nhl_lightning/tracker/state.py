"""What is known about a run. Other files read its fields, and change them through its methods."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from nhl_lightning.functional.precision import moved
from nhl_lightning.probe.modules import Modules
from nhl_lightning.probe.probe import Batch, Probe
from nhl_lightning.quantities.baseline import Baseline
from nhl_lightning.quantities.targets import Targets
from nhl_lightning.results import Results
from nhl_lightning.results.results import Latest
from nhl_lightning.tracker.subject import Training
from nhl_lightning.tracker.weights import StartingWeights


@dataclass
class State:
    results: Results
    #: The watched submodule or method of a LightningModule, once it is found.
    path: str | None = None
    training: Training = field(default_factory=Training)
    probe: Probe | None = None
    #: How many samples the probe should get, and whether it has all that it will get.
    wanted: int = 0
    full: bool = False
    #: Kept only until the baseline is taken.
    start_weights: StartingWeights | None = None
    baseline: Baseline | None = None
    #: By part, a checksum of each weight layer that has not moved since the baseline.
    unmoved: dict[str, Tensor] | None = None
    #: The last step with pictures, and the last one that training is known to have reached.
    picture_step: int | None = None
    step: int = 0
    #: The arguments that it was measured with, as builtins, for a resume to compare its own with.
    arguments: dict[str, Any] = field(default_factory=dict)
    #: What follows from the probe and need not be saved. Empty until the tensors are placed.
    memo: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def targets(self) -> Targets:
        if "targets" not in self.memo:
            batches = self.probe.batches if self.probe else ()
            self.memo["targets"] = Targets([(call.samples, targets) for call, targets in batches])
        found: Targets = self.memo["targets"]
        return found

    @property
    def bytes(self) -> int:
        """What the probe and its starting values add to a checkpoint."""
        layers = self.baseline.layers.values() if self.baseline else ()
        values = {t for v in layers for t in (v.preactivations, v.activations, v.means)}
        weights = self.baseline.weights.values() if self.baseline else ()
        values |= {t for layer in weights for t in (layer.link.matrix, layer.inputs)}
        return sum(t.nbytes for t in values if t is not None) + (
            self.probe.bytes if self.probe else 0
        )

    def keep_start(self, root: nn.Module, owner: str, *, forms: bool = True) -> None:
        """Copy those weights of the submodule `owner` that there is no copy of yet."""
        earlier = self.start_weights or StartingWeights()
        self.start_weights = earlier.completed(root, owner, forms=forms)

    def knows_start(self, root: nn.Module, owner: str) -> bool:
        return self.start_weights is not None and self.start_weights.cover(root, owner)

    def start_at(self, step: int) -> None:
        """The baseline will be that of the weights as they are now."""
        self.results.begin_at(step)
        self.start_weights = None

    def take_results(self, results: Results) -> None:
        self.results = results

    def continue_from(self, earlier: "State") -> None:
        """Take over the history of a state that has no probe, and keep this one's baseline."""
        self.results = replace(earlier.results, start_step=earlier.step, setup=self.results.setup)
        self.step, self.picture_step = earlier.step, None

    def watch(self, path: str, training: Training, probe: Probe, wanted: int) -> None:
        """Begin a probe with some samples, which is full if it has the `wanted` number."""
        self.path, self.training, self.wanted = path, training, wanted
        self._set_probe(probe)

    def gather(self, batch: Batch) -> None:
        assert self.probe is not None
        size = max(self.probe.batch_size, batch.call.samples)
        probe = self.probe.extended(first_samples(batch, self.wanted - self.probe.samples))
        self._set_probe(replace(probe, batch_size=size))

    def spread_rows(self) -> None:
        """Stop taking the first positions, as a checkpoint of format 1 asks."""
        assert self.probe is not None
        self.probe, self.memo = replace(self.probe, first_rows=False), {}

    def close_probe(self) -> None:
        self.full = self.probe is not None

    def drop_start(self) -> None:
        self.start_weights = None

    def set_baseline(self, baseline: Baseline, checksums: dict[str, Tensor]) -> None:
        self.baseline, self.unmoved, self.start_weights = baseline, checksums, None

    def forget_baseline(self) -> None:
        """For measuring another model than the one that it was taken from."""
        self.baseline, self.unmoved, self.start_weights = None, None, None

    def record(self, step: int, numbers: dict[str, float], latest: Latest) -> None:
        self.results.add(step, numbers, latest)
        if self.unmoved is not None and latest.unmoved is not None:
            self.unmoved = {part: self.unmoved[part] for part in latest.unmoved}
        self.step = max(step, self.step)

    def draws_at(self, step: int, *, last: bool = False) -> bool:
        """Whether a step gets pictures: the first, the last, and those at doubling intervals."""
        drawn, start = self.picture_step, self.results.start_step
        return drawn is None or (drawn != step and (last or step - start >= 2 * (drawn - start)))

    def use(self, arguments: dict[str, Any]) -> None:
        self.arguments = self.arguments | arguments

    def place_probe(self, model: Any) -> Probe:
        """Move the probe to the model, once."""
        assert self.probe is not None
        if "placed" not in self.memo:
            modules = Modules(model)
            self.probe = self.probe.mapped(lambda b: Batch(b.call.placed(modules), b.targets))
            self.memo = {"placed": True}
        return self.probe

    def place_baseline(self, device: torch.device) -> Baseline | None:
        if self.baseline is not None and self.memo.get("device") != device:
            self.baseline = self.baseline.mapped(lambda tensor: moved(tensor, device))
            self.unmoved = self.unmoved and {p: sums.to(device) for p, sums in self.unmoved.items()}
            self.memo["device"] = device
        return self.baseline

    def release(self) -> None:
        """Move everything to the host, so that the device's memory is free after a run."""
        self.place_baseline(torch.device("cpu"))
        if self.probe is not None:
            self.probe = self.probe.mapped(lambda batch: batch.mapped(lambda tensor: tensor.cpu()))
        if self.start_weights is not None:
            values = self.start_weights.values.items()
            host = {name: v.cpu() if isinstance(v, Tensor) else v for name, v in values}
            self.start_weights = replace(self.start_weights, values=host)
        self.memo = {}

    def _set_probe(self, probe: Probe) -> None:
        self.probe, self.full, self.memo = probe, probe.samples >= self.wanted, {}


def first_samples(batch: Batch, count: int) -> Batch:
    """Copied, since a view would keep all the rest alive."""
    if batch.call.samples <= count:
        return batch
    return batch.take(slice(count)).mapped(lambda tensor: tensor.clone())
