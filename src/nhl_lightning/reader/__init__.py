"""Read a `Ladder` out of an unmodified module, by recording the ops of one forward pass.

`read` goes through four stages, each a folder that imports only from the earlier ones: `record`,
`graph`, `layers` and `values`. Other parts import from here alone.
"""

from nhl_lightning.ladder.checks import Check, check_finite, judged, settle, stacked
from nhl_lightning.ladder.parameters import ScaledParameter
from nhl_lightning.probe.call import tensors_in
from nhl_lightning.reader.graph.dense import recurrent_matrices
from nhl_lightning.reader.graph.stored import embeddings, scalar_step, unscaled
from nhl_lightning.reader.read import Reading, laid_out, ops_of, read, read_ladder
from nhl_lightning.reader.record.nodes import Node, ancestors
from nhl_lightning.reader.record.ops import Kind
from nhl_lightning.reader.values.assembly import Extras

__all__ = ["Check", "Extras", "Reading", "check_finite", "judged", "laid_out", "read"]
__all__ += ["ScaledParameter", "read_ladder", "settle", "stacked", "tensors_in"]
# For a part that walks the ops itself.
__all__ += ["Kind", "Node", "ancestors", "embeddings", "ops_of", "recurrent_matrices"]
__all__ += ["scalar_step", "unscaled"]
