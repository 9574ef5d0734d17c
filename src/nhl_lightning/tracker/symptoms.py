"""Signs in a layer's values, the outputs and the weights, from which causes are named."""

import math
from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.centred import Centred
from nhl_lightning.functional.kernels import directions
from nhl_lightning.functional.precision import frobenius_norm, widened
from nhl_lightning.functional.score import FEWEST_ROWS
from nhl_lightning.ladder import Ladder

#: Below its edge on every row a unit is dead, and past it on nine rows of ten it is saturated.
_DEAD_BELOW = {"relu": 0.0, "relu6": 0.0, "squared_relu": 0.0, "gelu": -3.0, "gelu_tanh": -3.0}
_DEAD_BELOW |= {"hardswish": -3.0, "elu": -4.0, "selu": -4.0, "softplus": -4.0}
_DEAD_BELOW |= {"silu": -5.0, "mish": -5.0}
_SATURATED_PAST = {"hardtanh": 1.0, "erf": 1.9, "tanh": 2.5, "hardsigmoid": 3.0}
_SATURATED_PAST |= {"sigmoid": 5.0, "softsign": 5.0}
#: Participation ratios: features have collapsed if they fall from the first to under the second.
SEVERAL_DIRECTIONS, ONE_DIRECTION = 4.0, 1.5


def stuck_share(preactivations: Float[Tensor, "rows neurons"], activation: str) -> Tensor:
    if len(preactivations) < FEWEST_ROWS:
        # A unit that is quiet on a few rows may well answer to others.
        return preactivations.new_zeros(())
    if activation in _DEAD_BELOW:
        return (preactivations.amax(0) <= _DEAD_BELOW[activation]).float().mean()
    is_past = preactivations.abs() > _SATURATED_PAST.get(activation, math.inf)
    return (is_past.float().mean(0) >= 0.9).float().mean()


def has_only_outliers(features: Float[Tensor, "rows neurons"]) -> bool:
    """Whether a few huge rows or neurons hide many directions, as in large transformers."""
    rows, neurons = features.shape
    sizes = (features - features.mean(0)).square()
    usual = features[sizes.sum(1).topk(rows - math.ceil(rows / 20), largest=False).indices]
    usual = usual[:, usual.var(0).topk(neurons - neurons // 100, largest=False).indices]
    return bool(directions(Centred(usual)) >= SEVERAL_DIRECTIONS)


def spread(outputs: Tensor) -> list[float]:
    """How much the outputs vary: in their own units, in direction, and in how many ways."""
    if outputs.ndim != 2 or min(outputs.shape) < SEVERAL_DIRECTIONS:
        return []
    values = widened(outputs)
    both = values, torch.nn.functional.normalize(values)
    found = [frobenius_norm(rows - rows.mean(0)) / math.sqrt(len(rows)) for rows in both]
    return torch.stack([*found, directions(Centred(values))]).tolist()


def outputs_collapse(start: list[float], now: list[float]) -> str:
    """From their `spread`, as a clause; empty if they have not collapsed."""
    if not (start and now):
        return ""
    if now[1] < min(0.1, start[1] / 5):
        return f"their directions differ by {now[1]:.2g}, against {start[1]:.2g} at the start"
    if now[0] < start[0] / 20:
        return f"they differ by {now[0] / start[0]:.2g} of what they did at the start"
    if start[2] >= SEVERAL_DIRECTIONS and now[2] < ONE_DIRECTION:
        return f"they lie along one direction, against {start[2]:.0f} at the start"
    return ""


def sizes(matrices: Iterable[Tensor]) -> list[list[float]]:
    """Each one's norm and sum."""
    flat = (widened(matrix.detach()).flatten(1) for matrix in matrices)
    pairs = [torch.stack([frobenius_norm(matrix), matrix.sum()]) for matrix in flat]
    return torch.stack([pair.to(pairs[0]) for pair in pairs]).tolist() if pairs else []


def layer_sizes(ladder: Ladder) -> list[float]:
    norms = [frobenius_norm(rung.preactivations).cpu() for rung in ladder.feature_sets.values()]
    return torch.stack(norms).tolist()


def looks_trained(ladder: Ladder) -> bool:
    """Whether most weight matrices have a direction that independent entries would not give."""
    layers = (layer for layer in ladder.weight_layers.values() if layer.role != "readout")
    matrices = [layer.link.matrix for layer in layers if min(layer.link.matrix.shape) >= 8]
    ratios = list(map(_against_the_random_edge, matrices[:: len(matrices) // 6 + 1]))
    return bool(ratios) and 2 * int((torch.stack(ratios) > 1.25).sum()) >= len(ratios)


def _against_the_random_edge(matrix: Tensor) -> Tensor:
    """The largest singular value, over the √rows + √columns deviations of a random matrix."""
    centred = widened(matrix) - widened(matrix).mean()
    centred = centred / centred.std()
    vector = centred.sum(0)
    for _ in range(6):
        vector = centred @ (vector / vector.norm()) @ centred
    ratio: Tensor = vector.norm().sqrt() / sum(map(math.sqrt, matrix.shape))
    return ratio.cpu()
