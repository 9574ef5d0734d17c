"""A chain's group norms, and the bounds on its complexity and generalisation."""

import math

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import vector_norm

from nhl_lightning.functional.bounds import balanced_product, rademacher_factor
from nhl_lightning.functional.centred import Scalar
from nhl_lightning.functional.kernels import span_floor
from nhl_lightning.functional.norms import power_mean
from nhl_lightning.functional.precision import frobenius_norm, full_precision, widened, widest_dtype
from nhl_lightning.ladder import Ladder, LadderError, WeightLayer
from nhl_lightning.ladder.link import times
from nhl_lightning.quantities.tangent import output_gradients


def ladder_norms(ladder: Ladder, p: float) -> Float[Tensor, " depth"]:
    """M₁ ... M_L of a chain."""
    layers = list(ladder.weight_layers.values())[-len(ladder.chain()) :]
    return torch.stack([group_norm(layer, p) for layer in layers])


def group_norm(layer: WeightLayer, p: float) -> Scalar:
    """W = fan_in · A, so the root mean square of a row of W is √fan_in times its norm in A."""
    link = layer.link
    root = 1.0 if layer.role == "first" else link.fan_in**0.5
    radii, factor = link.unscaled_row_norms, abs(link.scale) * root
    if layer.role == "readout":
        return times(vector_norm(radii), factor)
    if link.bias is None:
        return power_mean(radii, None, p, factor)
    return power_mean(times(radii, factor), link.bias, p)


def rkhs_norm(layer: WeightLayer) -> Scalar:
    """The group norm at p = 2, without the bias, of the weights' projection on the inputs' span."""
    assert layer.inputs is not None
    inputs = widened(layer.inputs)
    dtype = widest_dtype(inputs.device)
    _, sizes, directions = torch.linalg.svd(inputs.nan_to_num(0, 0, 0).to(dtype), False)
    projected = layer.link.weight.to(dtype) @ directions.T * (sizes > span_floor(inputs))
    norm: Tensor = frobenius_norm(projected) / layer.rate**0.5
    return norm.where(inputs.isfinite().all(), torch.nan).to(inputs.dtype)


def lower_bound(ladder: Ladder) -> Scalar:
    """max ‖∇f(x)‖ / Π J over the probe (Theorem 3b of "Neural Hilbert Ladders")."""
    constants = [rung.activation.lipschitz or 0.0 for rung in ladder.rungs]
    if not all(constants):
        raise LadderError("an activation has no known Lipschitz constant")
    first = ladder.chain()[0]
    squares = [first.pull(layers[0]).square().sum(1) for layers in output_gradients(ladder)]
    return torch.stack(squares).sum(0).amax().sqrt() / math.prod(constants)


def balanced_bound(ladder: Ladder) -> Scalar:
    """The least upper bound at p = 2 over all rescalings of the neurons."""
    _require_homogeneous(ladder)
    first, *later = ladder.chain()
    # Later biases vanish as the first layer is scaled down and the readout up.
    z = first.weight if first.bias is None else torch.column_stack([first.weight, first.bias])
    return balanced_product([z, *(link.weight for link in later)])


@full_precision()
def rademacher_bound(ladder: Ladder, rows: int, *, radius: float | None = None) -> Scalar:
    """C · R · Π J · (√(2 L log 2) + 1) / √n, after Theorem 10 of "Neural Hilbert Ladders".

    It bounds the Rademacher complexity, on `rows` training inputs of norm at most `radius`, of all
    functions whose complexity is at most C, this network's balanced bound. `radius` defaults to
    the largest norm among the ladder's inputs. Raises `LadderError` where an assumption fails.

    Each hidden layer has its J = max(|σ(1)|, |σ(-1)|). The paper has J inside the logarithm, which
    is false for J > 1: σ / J has slope 1, so each layer scales the whole class by J.
    """
    if rows < 1:
        raise ValueError(f"`rows` is {rows}. Pass the size of the training set.")
    if radius is not None and not 0 < radius < math.inf:
        raise ValueError(f"`radius` is {radius}. Pass the largest norm that an input can have.")
    first, *later = ladder.chain()
    try:
        _require_homogeneous(ladder)
        if len(later[-1].matrix) > 1:
            raise LadderError(f"the network has {len(later[-1].matrix)} outputs, not one")
        if any(_is_used(link.bias) for link in later[:-1]):
            raise LadderError("a hidden layer after the first has a bias")
    except LadderError as error:
        raise LadderError(f"Theorem 10 does not apply: {error}.") from None
    size = ladder.inputs.square().sum(1).amax() if radius is None else radius**2
    # A first-layer bias is one more input, always 1.
    reach = (size + _is_used(first.bias)) ** 0.5
    factor = _slopes(ladder) * rademacher_factor(depth=ladder.depth, rows=rows)
    bound: Tensor = balanced_bound(ladder) * reach * factor
    return bound


def generalisation_bound(
    ladder: Ladder,
    rows: int,
    *,
    loss_lipschitz: float = 1.0,
    delta: float = 0.05,
    radius: float | None = None,
) -> Scalar:
    """2 J_loss · Rademacher + 3 √(log(2/δ) / 2n), from Corollary 11 of "Neural Hilbert Ladders".

    With probability 1 - `delta` this bounds the population risk minus the training risk, for a
    loss in [0, 1] with Lipschitz constant `loss_lipschitz`, over all functions of at most this
    complexity. Raises `LadderError` where an assumption fails.
    """
    if not 0 < delta < 1:
        raise ValueError(f"`delta` is {delta}. Pass a probability between 0 and 1.")
    if not 0 < loss_lipschitz < math.inf:
        raise ValueError(f"`loss_lipschitz` is {loss_lipschitz}. Pass a finite, positive number.")
    rademacher = rademacher_bound(ladder, rows, radius=radius)
    if _is_used(ladder.links[-1].bias):
        raise LadderError("Corollary 11 does not apply: the complexity leaves out the output bias.")
    return 2 * loss_lipschitz * rademacher + 3 * math.sqrt(math.log(2 / delta) / (2 * rows))


def _require_homogeneous(ladder: Ladder) -> None:
    for rung in ladder.rungs:
        if not rung.activation.homogeneous:
            raise LadderError(f"the activation `{rung.activation.name}` is not 1-homogeneous")


def _slopes(ladder: Ladder) -> float:
    """Π J. For a 1-homogeneous σ, J is its Lipschitz constant."""
    return math.prod(rung.activation.lipschitz or 1.0 for rung in ladder.rungs)


def _is_used(bias: Tensor | None) -> bool:
    return bias is not None and bool(bias.any())
