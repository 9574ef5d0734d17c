"""Read a `Ladder` out of an unmodified module, by recording the ops of one forward pass.

`read` goes through four stages, each a folder that imports only from the earlier ones: `record`,
`graph`, `layers` and `values`. Other parts import from here alone.
"""

from nhl_lightning.reader.graph.stored import ScaledParameter
from nhl_lightning.reader.read import Reading, copied, laid_out, read, read_ladder
from nhl_lightning.reader.record.tape import tensors_in
from nhl_lightning.reader.uses import Product, Term, Uses, read_uses
from nhl_lightning.reader.values.assembly import Extras
from nhl_lightning.reader.values.checks import Check, check_finite, judged, settle, stacked

__all__ = [
    "Check",
    "Extras",
    "Product",
    "Reading",
    "ScaledParameter",
    "Term",
    "Uses",
    "check_finite",
    "copied",
    "judged",
    "laid_out",
    "read",
    "read_ladder",
    "read_uses",
    "settle",
    "stacked",
    "tensors_in",
]
