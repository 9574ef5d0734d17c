"""Read a `Ladder` out of an unmodified module, by recording the ops of one forward pass.

`read` goes through four stages, each a folder that imports only from the earlier ones: `record`,
`graph`, `layers` and `values`. Other parts import from here alone.
"""

from nhl_lightning.reader.graph.dense import recurrent_matrices
from nhl_lightning.reader.graph.stored import embeddings, scalar_step, unscaled
from nhl_lightning.reader.read import Reading, laid_out, ops_of, read, read_ladder
from nhl_lightning.reader.record.nodes import Node, ancestors
from nhl_lightning.reader.record.ops import Kind
from nhl_lightning.reader.values.assembly import Extras

__all__ = ["Extras", "Reading", "laid_out", "read", "read_ladder"]
# For a part that walks the ops itself.
__all__ += ["Kind", "Node", "ancestors", "embeddings", "ops_of", "recurrent_matrices"]
__all__ += ["scalar_step", "unscaled"]
