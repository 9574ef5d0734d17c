"""How much of the targets a layer's features explain on rows that the predictor has not seen."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from nhl_lightning.functional.alignment import as_targets
from nhl_lightning.functional.centred import Centred, Scalar, centre
from nhl_lightning.functional.inputs import Array, as_rows, require_same_rows
from nhl_lightning.functional.precision import full_precision, moved, widened

#: On fewer rows a score is mostly noise. Its time grows with the cube of their number.
FEWEST_ROWS, MOST_ROWS = 64, 8192
#: A score depends on the number of rows, so all runs and limits hold out and score as many.
HELD_OUT_SAMPLES, SCORED_ROWS = 256, 512
_RIDGE = 0.1
#: Leaving one row out of a smaller class leaves too few to predict it from.
_FEWEST_IN_A_CLASS = 4


@full_precision()
def score(features: Array, targets: Array) -> Scalar:
    """The share of the targets' variance that kernel ridge explains, leaving one row out: 0 to 1.

    The kernel is exp(-d / 2 RMS(d)) of the distance d between two rows' features, so the predictor
    is nonlinear, as the layers after these features are. It has a ridge of 0.1 and a free
    intercept, and its predictions get one least-squares factor from 0 to 2. Integer targets are
    classes, of which those with under 4 rows do not count. It needs 64 rows, and is NaN where the
    targets are constant, or the features vary by no more than their rounding.

    >>> x = torch.linspace(-3, 3, 100)[:, None]
    >>> score(x, x.sin()) > 0.95, score(torch.ones(100, 4), x.sin())
    (tensor(True), tensor(0.))
    """
    rows, values = as_rows(features, "features"), as_targets(targets)
    require_same_rows(features=rows, targets=values)
    if not FEWEST_ROWS <= len(rows) <= MOST_ROWS:
        raise ValueError(
            f"`features` has {len(rows)} rows. A score needs from {FEWEST_ROWS} to {MOST_ROWS}."
        )
    errors = row_errors(rows, scored_targets(moved(values, rows.device)))
    return (1 - errors.mean()).clamp_min(0)


def scored_targets(values: Tensor) -> Float[Tensor, "rows columns"]:
    """`as_targets` values as centred columns of a total square of 1 a row."""
    if not values.is_floating_point():
        # Searching the sorted labels numbers the classes without `unique`, which syncs the host.
        ordered = values.sort().values
        first = torch.searchsorted(ordered, values.contiguous())
        counts = torch.searchsorted(ordered, values.contiguous(), right=True) - first
        columns = torch.arange(len(values), device=values.device)
        values = (first[:, None] == columns) & (counts >= _FEWEST_IN_A_CLASS)[:, None]
    centred = centre(widened(values))
    centred = centred / centred.abs().amax()
    return centred / centred.square().sum(1).mean().sqrt()


def row_errors(
    features: Float[Tensor, "rows neurons"], targets: Float[Tensor, "rows columns"]
) -> Float[Tensor, " rows"]:
    """Each row's squared error, in units of the mean one of predicting the other rows' mean.

    `targets` come from `scored_targets`.
    """
    centred, rows = Centred(features), len(features)
    gram = centred.features @ centred.features.T
    squares = (gram.diagonal()[:, None] + gram.diagonal()).sub_(gram, alpha=2).clamp_min_(0)
    tiny = torch.finfo(gram.dtype).tiny
    identity = torch.eye(rows, dtype=gram.dtype, device=gram.device)
    # The root has no slope at 0, which every row's distance from itself is.
    distances = (squares / (4 * squares.mean()).clamp_min(tiny)).clamp_min_(tiny).sqrt()
    factor = torch.linalg.cholesky_ex(distances.neg().exp_().add(identity, alpha=_RIDGE)).L
    # The kernel's inverse is root.T @ root. Its part along the constant is the free intercept's.
    root = torch.linalg.solve_triangular(factor, identity, upper=False, left=False)
    constant = nn.functional.normalize(root.sum(1), dim=0)
    root = root.addr(constant, constant @ root, alpha=-1)
    wanted = targets.to(gram)
    residuals = root.T @ (root @ wanted) / root.square().sum(0)[:, None]
    # A row's target less the others' mean is n / (n - 1) of its centred value.
    guess = wanted - residuals * ((rows - 1) / rows)
    # One fitted factor stands in for a search over ridges, and keeps the score from going below 0.
    gain = ((guess * wanted).sum() / guess.square().sum().clamp_min(tiny)).clamp(0, 2)
    errors: Tensor = (wanted - gain * centred.varies * guess).square().sum(1)
    return errors.where(centred.varies | (centred.trace == 0), torch.nan)
