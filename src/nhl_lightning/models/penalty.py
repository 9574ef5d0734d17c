"""The complexity bound as a term of a loss."""

from typing import Any

from nhl_lightning.functional.centred import Scalar
from nhl_lightning.functional.norms import check_p
from nhl_lightning.probe.modules import Model
from nhl_lightning.quantities.norms import ladder_norms
from nhl_lightning.rates.layers import read_layers


def complexity_penalty(module: Model, inputs: Any, *, p: float = 2.0) -> Scalar:
    """The product of a chain's group norms, differentiable in the module's parameters.

    `inputs` is a batch to read the module on; the value does not depend on it.

    >>> import torch
    >>> from nhl_lightning import MeanFieldMLP
    >>> complexity_penalty(MeanFieldMLP(3, 8), torch.randn(4, 3)).requires_grad
    True
    """
    check_p(p)
    return ladder_norms(read_layers(module, inputs, differentiable=True).ladder, p).prod()
