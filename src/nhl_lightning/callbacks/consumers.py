"""The callbacks and schedulers that act on the monitor's tags."""

import re
from typing import Any

from lightning.pytorch import Trainer

from nhl_lightning._compat import trainer as ask
from nhl_lightning.quantities.table import TABLE


class Consumers:
    def __init__(self, trainer: Trainer, name: str) -> None:
        self._trainer, self._checkpoints = trainer, ask.callbacks_named(trainer, "ModelCheckpoint")
        # By the whole group, since another monitor's name may start with this one's.
        self._groups = {f"{name}_{quantity}": quantity for quantity in TABLE}
        everyone = [*ask.callbacks_named(trainer, "Callback"), *trainer.lr_scheduler_configs]
        found = [(consumer, self._tags_of(consumer)) for consumer in everyone]
        self._consumers = [consumer for consumer, tags in found if tags]
        self.tags = [tag for _, tags in found for tag in tags]
        quantities = {self._quantity_of(tag) for tag in self.tags}
        self.need_held_out = not quantities.isdisjoint({"score_held_out", "alignment_held_out"})
        self.need_scores = self.need_held_out or "score" in quantities

    def look_after_this_batch(self) -> bool:
        """Whether one acts inside the epoch, and not only after validation or at its end."""
        return any(
            ask.saves_after_this_batch(self._trainer, consumer)
            if consumer in self._checkpoints
            else getattr(consumer, "interval", "") == "step"
            for consumer in self._consumers
        )

    def _tags_of(self, consumer: Any) -> list[str]:
        tags = [str(getattr(consumer, "monitor", ""))]
        if consumer in self._checkpoints:
            tags += re.findall(r"\{([^{}:]+)", consumer.filename or "")
        return list(filter(self._quantity_of, tags))

    def _quantity_of(self, tag: str) -> str | None:
        return next((q for group, q in self._groups.items() if tag.startswith(f"{group}/")), None)
