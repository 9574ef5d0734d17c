"""A callback class that both of Lightning's packages accept."""

from typing import TYPE_CHECKING

import lightning.pytorch
import pytorch_lightning

if TYPE_CHECKING:
    Callback = lightning.pytorch.Callback
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """Each package's Trainer tests for its own class with `isinstance`."""
