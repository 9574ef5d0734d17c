"""Read a `Ladder` out of an unmodified module, by recording the ops of one forward pass.

Other parts import from here alone.
"""

from nhl_lightning.reader.graph.stored import ScaledParameter
from nhl_lightning.reader.read import Reading, copied, read, read_ladder
from nhl_lightning.reader.record.tape import tensors_in
from nhl_lightning.reader.tables import table_scales
from nhl_lightning.reader.values.assembly import Extras
from nhl_lightning.reader.values.checks import Check, check_finite, judged, settle, stacked

__all__ = [
    "Check",
    "Extras",
    "Reading",
    "ScaledParameter",
    "check_finite",
    "copied",
    "judged",
    "read",
    "read_ladder",
    "settle",
    "stacked",
    "table_scales",
    "tensors_in",
]
