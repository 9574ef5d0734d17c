"""The monitor's arguments, checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from nhl_lightning.callbacks.batches import Target
from nhl_lightning.callbacks.probes import Probe
from nhl_lightning.functional.norms import check_p
from nhl_lightning.quantities.arguments import check_layers
from nhl_lightning.reader.probe import MAX_ROWS


@dataclass
class Settings:
    module: str | None
    target: Target
    every_n_steps: int | None
    probe_size: int
    quantities: tuple[str, ...]
    p: float
    name: str
    strict: bool
    layers: Sequence[int] | None
    probe: Probe | None = None

    def __post_init__(self) -> None:
        check_p(self.p)
        check_layers(self.layers)
        if not (isinstance(self.probe_size, Integral) and 1 <= self.probe_size <= MAX_ROWS):
            raise ValueError(
                f"`probe_size` is {self.probe_size!r}. Pass from 1 to {MAX_ROWS} rows."
            )
        every = self.every_n_steps
        if every is not None and not (isinstance(every, Integral) and every >= 1):
            raise ValueError(f"`every_n_steps` is {every!r}. Pass a whole number from 1, or None.")
        if not (isinstance(self.name, str) and self.name.strip()):
            raise ValueError(f"`name` is {self.name!r}. Pass the text that tags should start with.")
        if not isinstance(self.module, str | None):
            raise TypeError(
                f"`module` is a {type(self.module).__name__}. Pass its name in the "
                'LightningModule, such as module="head".'
            )
        if not (isinstance(self.target, str | Integral | None) or callable(self.target)):
            raise TypeError(
                f"`target` is a {type(self.target).__name__}. Pass a key, an index or a function "
                "of the batch; the targets themselves go in probe=(inputs, targets)."
            )

    @property
    def wants_targets(self) -> bool:
        return not {"alignment", "alignment_debiased", "tangent"}.isdisjoint(self.quantities)
