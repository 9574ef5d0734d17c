"""What a user asks to have measured, checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Integral

from nhl_lightning.functional.norms import check_p
from nhl_lightning.ladder import Ladder
from nhl_lightning.ladder.ladder import numbered_part
from nhl_lightning.reader import Extras

#: Layer numbers, names and glob patterns.
Layers = Sequence[int | str] | str | None


@dataclass(frozen=True)
class Request:
    #: In the order in which they are computed.
    quantities: tuple[str, ...]
    #: Those of them that were asked for by their own name, and not as part of a group.
    by_name: frozenset[str] = frozenset()
    p: float = 2.0
    layers: tuple[int | str, ...] | None = None
    bias_lr: float | None = None
    keeps_kernels: bool = False

    def __post_init__(self) -> None:
        check_p(self.p)

    @property
    def extras(self) -> Extras:
        return Extras(
            inputs=self.wants("bracket", "rkhs_norm", "tangent", "update"),
            loops=self.wants("contraction"),
            gradients=self.wants("tangent"),
        )

    @property
    def wants_targets(self) -> bool:
        return self.wants("alignment", "alignment_debiased", "score", "spectrum", "tangent")

    @property
    def wants_held_out(self) -> bool:
        return self.wants("score_held_out", "alignment_held_out")

    def wants(self, *names: str) -> bool:
        return any(name in self.quantities for name in names)

    def chooses(self, part: str, name: str) -> bool:
        return self.layers is None or any(_matches(item, part, name) for item in self.layers)

    def check_layers(self, ladder: Ladder) -> None:
        """Raise unless every entry of `layers` stands for something in the ladder."""
        known = [(part, rung.name) for part, rung in ladder.feature_sets.items()]
        known += [(part, layer.link.name) for part, layer in ladder.weight_layers.items()]
        known.append((numbered_part(ladder.depth), ""))
        for item in self.layers or ():
            if not any(_matches(item, *entry) for entry in known):
                names = list(dict.fromkeys(name for _, name in known if name))
                raise ValueError(
                    f"`layers` has {item!r}, which the model does not. Pass layer numbers from 1 "
                    f"to {ladder.depth}, or names or patterns for: {', '.join(names[:40])}"
                    f"{', ...' if len(names) > 40 else '.'}"
                )


def checked_layers(layers: Layers) -> tuple[int | str, ...] | None:
    if layers is None:
        return None
    listed = [layers] if isinstance(layers, str) else layers if hasattr(layers, "__iter__") else []
    items = [int(item) if isinstance(item, Integral) else item for item in listed]
    if not items or not all(isinstance(i, str) or (isinstance(i, int) and i >= 1) for i in items):
        raise ValueError(
            f"`layers` is {layers!r}. Pass a list of layer numbers counted from 1, of names, or of "
            'patterns such as "blocks.*".'
        )
    return tuple(str(item) if isinstance(item, str) else item for item in items)


def _matches(item: int | str, part: str, name: str) -> bool:
    if isinstance(item, int):
        return part == numbered_part(item)
    return any(own and (own == item or fnmatchcase(own, item)) for own in (part, name))
