"""The infinite-width limit of a user's own model and optimizer."""

import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nhl_lightning.functional.inputs import Array, as_tensor, require_same_rows
from nhl_lightning.functional.precision import full_precision
from nhl_lightning.functional.score import HELD_OUT_SAMPLES
from nhl_lightning.ladder import LadderError
from nhl_lightning.ladder.checks import settle
from nhl_lightning.limits.chain import chain_of
from nhl_lightning.limits.dynamics.problem import (
    Probe,
    Problem,
    finite_rows,
    paired,
    read_probe,
)
from nhl_lightning.limits.memory import MEMORY_LIMIT
from nhl_lightning.limits.objective import Criterion, head_of, loss_of
from nhl_lightning.limits.solution import NHLSolution
from nhl_lightning.limits.solver import solved
from nhl_lightning.probe.call import as_call
from nhl_lightning.probe.fingerprints import fingerprints, padding_of
from nhl_lightning.reader import read, read_ladder

#: Into how many parts one number of steps is cut.
_PARTS = 20


def infinite_width(
    module: nn.Module,
    inputs: Array,
    targets: Array,
    *,
    optimizer: Optimizer,
    steps: int | Iterable[int],
    loss: str | Criterion,
    probe: Probe | None = None,
    held_out: tuple[Array, Array] | None = None,
    particles: int | Iterable[int] | None = None,
    seed: int = 0,
    memory_limit: float = MEMORY_LIMIT,
) -> NHLSolution:
    """What training this untrained model with this optimizer would do at infinite width.

    The model must be a chain whose later layers start at order 1/width, and the optimizer SGD at
    small mean-field rates. Each layer's rate, decay and starting spread are read from the two,
    which stay as they are. The spreads are estimates, so pass your widest model. The solution's
    `history` has the monitor's tags at `steps`.

    Args:
        module: Before its first step.
        inputs: All the training rows. Mini-batches of them tend to the same flow.
        targets: As `loss` takes them.
        optimizer: The model's own. It may have momentum and weight decay.
        steps: Where to read the limit; or the last one, for 21 evenly spaced steps.
        loss: Called as `loss(module(inputs), targets)`; or a name, as in `solve_nhl`.
        probe: The rows that the runs are measured on: inputs, or (inputs, targets). Default: the
            training set.
        held_out: (inputs, targets) for the held-out curves, of which it takes the rows that
            a run does.
        particles: As in `solve_nhl`.
        seed: As in `solve_nhl`.
        memory_limit: As in `solve_nhl`.

    Raises:
        LadderError: For a model or an optimizer outside the theory, with the change to make.
        ValueError: For bad data, and for a set-up whose limit never moves.

    >>> from nhl_lightning import MeanFieldMLP, mean_field_param_groups
    >>> net, x = MeanFieldMLP(1, 256, activation="tanh"), torch.linspace(-1, 1, 8)[:, None]
    >>> sgd = torch.optim.SGD(mean_field_param_groups(net, x, lr=0.02))
    >>> limit = infinite_width(net, x, x.sin(), optimizer=sgd, steps=[0, 100], loss=nn.MSELoss())
    >>> limit.history.steps, limit.history["nhl_drift/layer_2"][0]
    ([0, 100], 0.0)
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` is a {type(module).__name__}. Pass the untrained `nn.Module`.")
    steps = _read_steps(steps)
    inputs, targets = as_tensor(inputs, "inputs"), as_tensor(targets, "targets").detach().clone()
    require_same_rows(inputs=inputs, targets=targets)
    with torch.no_grad(), full_precision():
        reading = read(module, inputs)
        settle(reading.checks)
        ladder, chain = reading.ladder, chain_of(reading, optimizer)
        if len(ladder.inputs) != len(inputs):
            raise LadderError("The model has several rows for each input. Pass one for each.")
        head = head_of(module, ladder, chain.stored)
        rows = finite_rows(ladder.inputs, "inputs", ladder.device)
        first_outputs = chain.first_outputs.detach().to(rows, copy=True)
        outputs = first_outputs.expand(len(rows), -1)
        seen = (rows, targets) if probe is None else _through_the_front(module, probe)
        known = inputs if probe is None else as_tensor(paired(probe)[0], "probe")
        unseen = None if held_out is None else _through_the_front(module, _sampled(held_out, known))
        problem = Problem(
            rows,
            loss_of(loss, head, targets, outputs, ladder.probe.dtype),
            tuple(step * chain.sgd.lr for step in steps),
            chain.activation,
            chain.weights,
            chain.biases,
            first_outputs,
            *read_probe(seen, rows, "probe"),
            *(() if unseen is None else read_probe(unseen, rows, "held_out")),
            sgd=chain.sgd,
        )
    solution = solved(problem, particles, seed, memory_limit)
    # Where gradient descent with momentum turns unstable.
    lr, momentum, *_ = chain.sgd
    excess = solution.sharpness * lr * (1 - momentum) / (2 * (1 + momentum))
    if excess > 1:
        warnings.warn(
            f"At this rate SGD overshoots before step {steps[-1]}, so the run will leave the flow. "
            f"Divide the rate by more than {excess:.2g}, and take as many times more steps.",
            RuntimeWarning,
            stacklevel=2,
        )
    return solution


def _read_steps(steps: Any) -> list[int]:
    if isinstance(steps, Integral):
        steps = [index * int(steps) // _PARTS for index in range(_PARTS + 1)]
    values = [float(step) for step in steps]
    if not values or not all(value >= 0 and value.is_integer() for value in values):
        raise ValueError(f"`steps` is {values}. Pass whole numbers of at least 0.")
    return sorted(set(map(int, values)))


def _sampled(held_out: tuple[Array, Array], probe: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that a run takes of them: the distinct ones with the smallest fingerprints."""
    inputs, targets = paired(held_out)
    if targets is None:
        raise ValueError("`held_out` has no targets. Pass (inputs, targets).")
    inputs, targets = as_tensor(inputs, "held_out"), as_tensor(targets, "held_out targets")
    require_same_rows(held_out=inputs, targets=targets)
    padding = padding_of(as_call(probe, "probe"))
    rows = {key: row for row, key in enumerate(fingerprints([inputs], padding).tolist())}
    keys = sorted(rows.keys() - set(fingerprints([probe], padding).tolist()))[:HELD_OUT_SAMPLES]
    if not keys:
        raise ValueError("Every row of `held_out` is in the probe. Pass rows that are not.")
    chosen = [rows[key] for key in keys]
    return inputs[chosen], targets[chosen]


def _through_the_front(module: nn.Module, rows: Probe) -> tuple[Tensor, Any]:
    """What the first weight layer reads, and the targets if there are any."""
    inputs, targets = paired(rows)
    return read_ladder(module, as_tensor(inputs, "inputs")).inputs, targets
