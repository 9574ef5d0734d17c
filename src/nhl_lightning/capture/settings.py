"""The monitor's arguments, checked."""

import operator
import zlib
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

from nhl_lightning.capture.batches import Target
from nhl_lightning.capture.given import GivenProbe
from nhl_lightning.quantities.request import Request
from nhl_lightning.tracker.arguments import arguments_of, check_name

DEFAULT_ROWS = 256


@dataclass(frozen=True)
class Settings:
    request: Request
    name: str
    module: str | None
    target: Target
    probe: GivenProbe | None
    #: None listens to validation.
    held_out: GivenProbe | bool | None
    probe_size: int | None
    mask: str | None
    every_n_steps: int | None
    strict: bool
    save_probe: bool | None

    def __post_init__(self) -> None:
        check_name(self.name)
        every = self.every_n_steps
        if every is not None and not (isinstance(every, Integral) and every >= 1):
            raise ValueError(f"`every_n_steps` is {every!r}. Pass a whole number from 1, or None.")
        for key, value in (("module", self.module), ("mask", self.mask)):
            if not isinstance(value, str | None):
                raise TypeError(
                    f"`{key}` is a {type(value).__name__}. Pass its name, such as "
                    'module="head" or mask="valid".'
                )
        if self.save_probe not in (None, True, False):
            raise TypeError(f"`save_probe` is {self.save_probe!r}. Pass None, True or False.")

    @property
    def arguments(self) -> dict[str, Any]:
        """As builtins, for a resume to compare with those that were saved."""
        target, held_out = self.target, self.held_out
        return {
            **arguments_of(self.request),
            **(self.probe.checksums if self.probe else {"inputs": None, "targets": None}),
            "held_out": held_out.checksums["inputs"] if isinstance(held_out, GivenProbe) else None,
            "target": _name_of(target),
            "target_code": zlib.crc32(repr(_code_of(target)).encode())
            if callable(target)
            else None,
            "module": self.module,
            "mask": self.mask,
            "probe_size": self.probe_size,
        }


def check_target(target: Target) -> None:
    if not (isinstance(target, str | Integral | None) or callable(target)):
        raise TypeError(
            f"`target` is a {type(target).__name__}. Pass a key, an index or a function "
            "of the batch; the targets themselves go in probe=(inputs, targets)."
        )


def _name_of(target: Target) -> str | None:
    if callable(target):
        return str(getattr(target, "__name__", type(target).__name__))
    return None if target is None else str(target)


def _code_of(value: Any, reach: int = 4) -> Any:
    """What tells two functions apart, and is the same for one function in another process."""
    if isinstance(value, str | bytes | int | float | None) or not reach:
        return value if reach else None
    if hasattr(value, "co_code"):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif hasattr(value, "__code__"):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = [value.__code__, value.__defaults__, *(c for c in cells if type(c) in (int, str))]
    elif isinstance(value, partial | operator.itemgetter | operator.attrgetter):
        parts = list(value.__reduce__()[1:])
    else:
        parts = list(value.items() if isinstance(value, dict) else value) if _is_nest(value) else []
    return [_code_of(part, reach - (not _is_nest(value))) for part in parts]


def _is_nest(value: Any) -> bool:
    return isinstance(value, tuple | list | dict)
