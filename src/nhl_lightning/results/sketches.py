"""A layer at one step, shrunk to what its pictures show."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]


class Histogram(NamedTuple):
    edges: Values
    counts: Values
    total: float
    total_of_squares: float


@dataclass
class Sketch:
    """Whatever was not asked for, or is not finite, is None."""

    #: The centred kernel of some rows or classes, in units of its mean diagonal.
    kernel: Values | None = None
    #: Which those are, in words, and the class of each if they have one.
    order: str = ""
    classes: list[int] = field(default_factory=list)
    preactivations: Histogram | None = None
    eigenvalues: Values | None = None
    #: The share of the targets that the top 1, 2, ... eigenvectors explain.
    target_shares: Values | None = None
