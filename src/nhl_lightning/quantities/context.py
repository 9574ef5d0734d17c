"""What a quantity is computed from."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from operator import mul

from torch import Tensor

from nhl_lightning.functional.alignment import as_targets, target_kernel
from nhl_lightning.functional.centred import Centred, CentredKernel
from nhl_lightning.functional.kernels import kernel_spectrum
from nhl_lightning.ladder import Ladder, Link, Rung
from nhl_lightning.ladder.ladder import Layer
from nhl_lightning.quantities.norms import ladder_norms
from nhl_lightning.quantities.tangent import Tangent, tangent_of


class NotApplicableError(Exception):
    """A quantity does not apply. The message says why, as a clause."""


@dataclass
class Baseline:
    """The little of the starting ladder that later measurements need."""

    #: The (rows, width) of every hidden layer.
    shapes: list[list[int]]
    #: The layers that are reported, by number.
    layers: dict[int, Layer]
    #: The centred tangent kernel, where it was asked for.
    tangent: Tensor | None = None
    #: The targets of the last measurement and their kernels, so that the next need not form them.
    targets: Tensor | None = None
    target_kernels: dict[Hashable, CentredKernel | None] = field(default_factory=dict)
    _stacks: dict[tuple[int, ...], Centred] = field(default_factory=dict)

    def centred(self, layers: tuple[int, ...]) -> Centred:
        """Kept, so that the start's Gram matrices are computed once."""
        if layers not in self._stacks:
            self._stacks[layers] = Centred([self.layers[n].activations for n in layers])
        return self._stacks[layers]


@dataclass
class Stack:
    """Neighbouring layers of one shape, which are measured together."""

    layers: tuple[int, ...]
    rungs: tuple[Rung, ...]
    #: The kernel of the targets of its rows, if there are any.
    targets: CentredKernel | None

    @cached_property
    def centred(self) -> Centred:
        return Centred([rung.activations for rung in self.rungs])

    @cached_property
    def target_inner(self) -> Tensor:
        assert self.targets is not None
        return self.targets.inner(self.centred)


@dataclass
class Context:
    """One ladder, with the intermediate results that several quantities share."""

    ladder: Ladder
    #: As they came, with one entry for each input of the probe.
    targets: Tensor | None = None
    baseline: Baseline | None = None
    p: float = 2.0
    #: The layer numbers to report; None for all.
    layers: Sequence[int] | None = None
    #: Filled as needed. Contexts with the same targets may share it.
    target_kernels: dict[Hashable, CentredKernel | None] = field(default_factory=dict)
    _spectra: dict[Rung, Tensor] = field(default_factory=dict)

    def chosen(self, layer: int) -> bool:
        return self.layers is None or layer in self.layers

    def rungs(self) -> Iterator[tuple[int, Rung]]:
        return ((n, rung) for n, rung in enumerate(self.ladder.rungs, 1) if self.chosen(n))

    def links(self) -> tuple[Link, ...]:
        if not self.ladder.links:
            raise NotApplicableError(self.ladder.reason)
        return self.ladder.links

    @cached_property
    def stacks(self) -> list[Stack]:
        def kind(item: tuple[int, Rung]) -> Hashable:
            layer, rung = item
            has_start = self.baseline is not None and layer in self.baseline.layers
            return rung.activations.shape, rung.activations.dtype, rung.tokens, has_start

        runs = [tuple(zip(*run, strict=True)) for _, run in groupby(self.rungs(), kind)]
        return [Stack(layers, rungs, self.target_kernel(rungs[0])) for layers, rungs in runs]

    def with_start(self) -> tuple[Baseline, list[Stack]]:
        if self.baseline is None:
            raise NotApplicableError("there is no baseline")
        return self.baseline, [s for s in self.stacks if s.layers[0] in self.baseline.layers]

    def row_targets(self, rung: Rung) -> Tensor | None:
        """One target for each of a layer's rows, if there is one."""
        if self.targets is None:
            return None
        return _targets_for(self.targets, self.ladder, rung)

    def target_kernel(self, rung: Rung) -> CentredKernel | None:
        like = rung.activations
        key = rung.tokens, self.ladder.pools_tokens, like.shape[0], like.dtype
        if key not in self.target_kernels:
            targets = self.row_targets(rung)
            self.target_kernels[key] = None if targets is None else target_kernel(targets, like)
        return self.target_kernels[key]

    def with_targets(self) -> list[tuple[CentredKernel, Stack]]:
        if self.targets is None:
            raise NotApplicableError("there are no targets")
        found = [(stack.targets, stack) for stack in self.stacks if stack.targets is not None]
        if self.stacks and not found:
            raise NotApplicableError("rows are tokens, and the targets are not one a token")
        return found

    def spectrum(self, rung: Rung) -> Tensor:
        if rung not in self._spectra:
            self._spectra[rung] = kernel_spectrum(rung.activations)
        return self._spectra[rung]

    @cached_property
    def norms(self) -> Tensor:
        self.links()
        return ladder_norms(self.ladder, self.p)

    @cached_property
    def tangent(self) -> Tangent:
        self.links()
        if self.ladder.shares_weights:
            raise NotApplicableError("its formula needs each layer to have weights of its own")
        return tangent_of(self.ladder)


def _targets_for(targets: Tensor, ladder: Ladder, rung: Rung) -> Tensor | None:
    """Targets as `as_targets` gives them, matched to rows that may be tokens."""
    rows = len(ladder.probe) * rung.tokens
    # After pooling, a second axis lists outputs, even if there are as many of them as tokens.
    if rows not in accumulate(targets.shape[: 1 if ladder.pools_tokens else None], mul):
        return None
    return as_targets(targets.reshape(rows, -1)[: len(rung.activations)])
