"""What `solve_nhl` and `infinite_width` return."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.precision import full_precision
from nhl_lightning.ladder.ladder import Ladder, numbered_part
from nhl_lightning.limits.dynamics.ladders import as_ladder
from nhl_lightning.limits.dynamics.run import Run
from nhl_lightning.limits.dynamics.span import outside
from nhl_lightning.limits.memory import require_memory
from nhl_lightning.limits.recording import Numbers, comparable
from nhl_lightning.results.history import History

TwoTime = Float[Tensor, "times times layers rows rows"]


@dataclass(frozen=True, eq=False, repr=False)
class NHLSolution:
    """The infinite-width network on the probe, at each requested time."""

    #: The times that were asked for.
    times: Float[Tensor, " times"]
    #: What the network gives on the probe.
    outputs: Float[Tensor, "times probe outputs"]
    #: κ of each hidden layer; index 0 is layer 1.
    kernels: Float[Tensor, "times layers probe probe"]
    #: On the training rows.
    loss: Float[Tensor, " times"]
    #: The probe's targets, where they are known.
    targets: Tensor | None
    #: The flow time of one step, which `infinite_width` reads and `solve_nhl` does not know.
    lr: float | None
    _run: Run
    _memory_limit: float

    @cached_property
    def history(self) -> History:
        """The monitor's default curves, and the kernels. Without `lr`, step i is `times[i]`."""
        return self.to_history()

    def to_history(
        self,
        *,
        lr: float | None = None,
        quantities: str | Sequence[str] = "default",
        p: float = 2.0,
        name: str = "nhl",
    ) -> History:
        """`history` for runs at the mean-field rate `lr`, with the monitor's other options.

        Each time goes to its nearest step. Other quantities than the default, or another `p`,
        take one more pass, which gives no scores and no held-out curves.

        Left out are undefined values, and those that a finite network's do
        not tend to: the kernel change and the feature change after layer 1, the group norms of
        the middle layers, and the upper bounds built from those.
        """
        history, indices = History(name), self.indices(lr)
        numbers: Iterable[Numbers] = (self._run.numbers[index] for index in indices.values())
        if not (isinstance(quantities, str) and quantities == "default" and p == 2):
            start, ladders = self.baseline, map(self.ladder, indices.values())
            numbers = (comparable(now, self.targets, start, quantities, p) for now in ladders)
        for (step, index), row in zip(indices.items(), numbers, strict=True):
            history.add(step, {f"{name}_{tag}": value for tag, value in row.items()})
            kernels = enumerate(self.kernels[index].cpu(), 1)
            history.kept[step] = {numbered_part(number): kernel for number, kernel in kernels}
        history.row_targets = None if self.targets is None else self.targets.cpu()
        return history

    def indices(self, lr: float | None = None) -> dict[int, int]:
        """For each step that a time rounds to, the index of the nearest such time."""
        times, lr = self._run.problem.times, self.lr if lr is None else lr
        if lr is None:
            return {index: index for index in range(len(times))}
        if not 0 < lr < math.inf:
            raise ValueError(f"`lr` is {lr}. Pass the positive mean-field rate of the finite runs.")
        steps = [time / float(lr) for time in times]
        farthest_first = sorted(range(len(steps)), key=lambda i: -abs(steps[i] - round(steps[i])))
        return dict(sorted({round(steps[index]): index for index in farthest_first}.items()))

    @property
    def sharpness(self) -> float:
        """The fastest rate at which the outputs were seen to relax; 0 if it was not looked at."""
        return self._run.sharpness

    @property
    def error(self) -> float:
        """An estimate of the largest absolute error anywhere in `outputs` and `kernels`.

        The first use of any of the three errors solves twice more, with other particles.
        """
        return float(self.output_error.maximum(self.kernel_error).max())

    @property
    def output_error(self) -> Float[Tensor, " times"]:
        """An estimate of the largest absolute error of `outputs` at each time."""
        return self._run.errors[:, 0].clone()

    @property
    def kernel_error(self) -> Float[Tensor, " times"]:
        """An estimate of the largest absolute error of `kernels` at each time."""
        return self._run.errors[:, 1:].amax(1)

    @property
    def particles(self) -> tuple[int, ...]:
        """The number of particles in each hidden layer."""
        return self._run.counts

    @property
    @full_precision()
    def baseline(self) -> Ladder:
        """The ladder at time 0, whether or not 0 is among `times`."""
        return as_ladder(self._run.start, self._run.problem, self._run.seed)

    @full_precision()
    def ladder(self, index: int) -> Ladder:
        """The particle network at `times[index]`.

        States between the first and the last are recomputed. Asking for them in increasing order
        costs one more pass in all.
        """
        run = self._run
        return as_ladder(run.network(self._position(index)), run.problem, run.seed)

    def two_time_kernels(self, indices: Sequence[int] | None = None) -> tuple[TwoTime, TwoTime]:
        """κ(t, s) and γ(t, s) on the probe, between the chosen `times` (default: all).

        `kappa[i, j, l, p, q]` is E σ(H_t(x_p)) σ(H_s(x_q)) in hidden layer l + 1, at the i-th and
        j-th chosen times. `gamma` is the same for Q σ'(H), averaged over the outputs.
        """
        return self._two_time(self._run.problem.span.probe, indices)

    def linear_kernels(
        self, indices: Sequence[int] | None = None
    ) -> tuple[TwoTime, Float[Tensor, "times times layers"]]:
        """K(t, s) and c(t, s) of a linear network: κ = xᵀ K x' and γ = c, whatever the probe."""
        problem = self._run.problem
        has_biases = any(own.rate or not own.starts_at_zero for own in problem.biases)
        if not problem.linear or has_biases:
            raise ValueError(
                f"K and c describe a linear network without biases, but this one has activation "
                f"{problem.activation.name}{' and biases' * has_biases}. Solve with "
                "activation='identity' and bias_std=0, or call `two_time_kernels`."
            )
        axes = problem.span.axes
        kappa, gamma = self._two_time(axes.T, indices)
        # Outside the rows' span z only decays, and the later layers see none of it.
        chosen = range(len(self.times)) if indices is None else map(self._position, indices)
        spreads = axes.new_tensor([self._run.network(index).unseen for index in chosen])
        unseen = outside(torch.eye(axes.shape[1]).to(axes), axes)
        kappa[:, :, 0] += spreads.outer(spreads)[..., None, None] * unseen
        return kappa, gamma[..., 0, 0].clone()

    @full_precision()
    def _two_time(self, rows: Tensor, indices: Sequence[int] | None) -> tuple[TwoTime, TwoTime]:
        chosen = list(map(self._position, range(len(self.times)) if indices is None else indices))
        if not chosen:
            raise ValueError("`indices` is empty. Pass at least one index into `times`.")
        run, points = self._run, len(chosen) * len(rows)
        factors = 2 * points * sum(run.counts) * (1 + run.problem.out_features)
        require_memory(
            (4 * points**2 * len(run.counts) + factors) * rows.element_size(),
            self._memory_limit,
            f"Two-time kernels at {len(chosen)} times on {len(rows)} rows",
            "Pass fewer `indices`",
        )
        fields = {index: self._fields(index, rows) for index in sorted(set(chosen))}
        forward, backward = zip(*(fields[index] for index in chosen), strict=True)
        return _products(forward), _products(backward)

    def _fields(self, index: int, rows: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """σ(H) and Q σ'(H) of each hidden layer."""
        network = self._run.network(index)
        fields = network.forward(rows)
        return fields.after, [part.flatten(1) for part in network.sensitivities(fields)]

    def _position(self, index: int) -> int:
        try:
            return range(len(self.times))[index]
        except (IndexError, TypeError) as error:
            raise type(error)(
                f"{index!r} is not an index into the {len(self.times)} `times`. Pass a position "
                "such as 0 or -1, not a time."
            ) from None

    def __repr__(self) -> str:
        return (
            f"NHLSolution({len(self.times)} times up to {self.times[-1]:g}, "
            f"particles={self.particles}, final loss={self.loss[-1]:.3g})"
        )


def _products(fields: Sequence[Sequence[Tensor]]) -> TwoTime:
    """The mean over particles of each pair's product, from fields listed by time, then layer."""
    layers = [torch.stack(layer) for layer in zip(*fields, strict=True)]
    return torch.stack([torch.einsum("tpi,sqi->tspq", u, u) / u.shape[2] for u in layers], dim=2)
