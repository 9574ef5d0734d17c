"""Compare the layers of two networks."""

import torch
from jaxtyping import Float
from torch import Tensor

from nhl_lightning.functional.alignment import alignment
from nhl_lightning.functional.centred import Centred
from nhl_lightning.functional.precision import full_precision, moved
from nhl_lightning.ladder import Ladder
from nhl_lightning.ladder.checks import settle
from nhl_lightning.quantities.arguments import check_same_inputs


@torch.no_grad()
@full_precision()
def cka_matrix(ladder_a: Ladder, ladder_b: Ladder) -> Float[Tensor, "a b"]:
    """CKA between each of one ladder's `feature_sets` and each of another's, on the same inputs.

    Rows are positions where all the layers have the same ones; otherwise they are samples,
    averaged over their positions.

    >>> from nhl_lightning import MeanFieldMLP, read_ladder
    >>> inputs = torch.randn(20, 3)
    >>> narrow, deep = MeanFieldMLP(3, 8), MeanFieldMLP(3, 16, depth=4)
    >>> cka_matrix(read_ladder(narrow, inputs), read_ladder(deep, inputs)).shape
    torch.Size([2, 3])
    """
    if not isinstance(ladder_a, Ladder):
        raise TypeError(f"`ladder_a` is a {type(ladder_a).__name__}. Pass a `read_ladder` result.")
    settle([check_same_inputs(ladder_a, ladder_b, "ladder_b")])
    sides = [ladder.feature_sets.values() for ladder in (ladder_a, ladder_b)]
    places = [rung.positions for side in sides for rung in side]
    first = places[0]
    same = first is not None and all(
        other and other.runs == first.runs and other.index.equal(first.index) for other in places
    )
    rows, columns = (
        [Centred(moved(rung.features(not same), ladder_a.device)) for rung in side]
        for side in sides
    )
    values = [alignment(a, b, a.inner(b)) for a in rows for b in columns]
    return torch.stack(values).view(len(rows), len(columns))
