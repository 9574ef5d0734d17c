"""What a quantity is computed from."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from nhl_lightning.functional.centred import Centred, CentredKernel
from nhl_lightning.functional.kernels import kernel_spectrum, target_spectrum
from nhl_lightning.ladder import Ladder, Rung, WeightLayer
from nhl_lightning.quantities.baseline import Baseline
from nhl_lightning.quantities.norms import group_norm
from nhl_lightning.quantities.request import Request
from nhl_lightning.quantities.tangent import Tangent, tangent_of, why_no_tangent
from nhl_lightning.quantities.targets import RowTargets, Targets


class NotApplicableError(Exception):
    """A quantity does not apply. The message says why, as a clause."""


@dataclass
class Stack:
    """The feature sets of one shape, which are measured together."""

    parts: tuple[str, ...]
    rungs: tuple[Rung, ...]
    targets: RowTargets | None
    #: Whether a kernel's row is a sample's mean over its positions.
    averaged: bool
    has_start: bool

    @property
    def features(self) -> list[Tensor]:
        return [rung.features(self.averaged) for rung in self.rungs]

    @cached_property
    def centred(self) -> Centred:
        return Centred(self.features)

    @cached_property
    def against_targets(self) -> tuple[CentredKernel, Centred, Tensor]:
        """The targets' kernel, the layers' on the labelled rows, and their inner products."""
        assert self.targets is not None
        whole = self.targets.labelled is None
        own = self.centred if whole else Centred(list(map(self.targets.of, self.features)))
        return self.targets.kernel, own, self.targets.kernel.inner(own)


@dataclass
class Context:
    """One ladder, with the intermediate results that several quantities share."""

    ladder: Ladder
    request: Request
    targets: Targets = field(default_factory=Targets)
    baseline: Baseline | None = None
    _norms: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def feature_sets(self) -> dict[str, Rung]:
        """Those that are to be reported."""
        found = self.ladder.feature_sets.items()
        return {part: rung for part, rung in found if self.request.chooses(part, rung.name)}

    @cached_property
    def weight_layers(self) -> dict[str, WeightLayer]:
        """Those that are to be reported."""
        found = self.ladder.weight_layers.items()
        return {part: w for part, w in found if self.request.chooses(part, w.link.name)}

    @cached_property
    def averaged(self) -> bool:
        return self.targets.averages(self.ladder)

    @cached_property
    def stacks(self) -> list[Stack]:
        def kind(item: tuple[str, Rung]) -> tuple[RowTargets | None, bool, Hashable]:
            part, rung = item
            start = self.baseline.layers.get(part) if self.baseline else None
            features = rung.features(self.averaged)
            has_start = start is not None and start.activations.shape == rung.activations.shape
            targets = self.targets.match(self.ladder, rung, self.averaged)
            return targets, has_start, (features.shape, features.dtype, rung.preactivations.shape)

        groups = defaultdict(list)
        for item in self.feature_sets.items():
            groups[kind(item)].append(item)
        stacks = []
        for (targets, has_start, _), group in groups.items():
            parts, rungs = zip(*group, strict=True)
            stacks.append(Stack(parts, rungs, targets, self.averaged, has_start))
        return stacks

    def chain(self) -> dict[str, WeightLayer]:
        """All the weight layers of a chain."""
        if not self.ladder.links:
            raise NotApplicableError(self.ladder.reason)
        return dict(list(self.ladder.weight_layers.items())[-len(self.ladder.links) :])

    def with_start(self) -> tuple[Baseline, list[Stack]]:
        if self.baseline is None:
            raise NotApplicableError("there is no baseline")
        return self.baseline, [stack for stack in self.stacks if stack.has_start]

    def with_targets(self) -> list[Stack]:
        if not self.targets:
            raise NotApplicableError("there are no targets")
        return [stack for stack in self.stacks if stack.targets is not None]

    def norm(self, part: str) -> Tensor:
        if part not in self._norms:
            self._norms[part] = group_norm(self.ladder.weight_layers[part], self.request.p)
        return self._norms[part]

    @cached_property
    def spectra(self) -> dict[str, tuple[Tensor, Tensor | None]]:
        """By part: the kernel's eigenvalues, and the targets' spectrum if there are targets."""
        found = {}
        for stack in self.stacks:
            targets = stack.targets
            for part, rows in zip(stack.parts, stack.features, strict=True):
                shares = target_spectrum(targets.of(rows), targets.values) if targets else None
                found[part] = kernel_spectrum(rows), shares
        return found

    @cached_property
    def tangent(self) -> Tangent:
        if reason := why_no_tangent(self.ladder):
            raise NotApplicableError(reason)
        return tangent_of(self.ladder, self.request.bias_lr)
