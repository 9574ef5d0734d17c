"""Keep many short fits from repeating themselves."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning.pytorch
import pytorch_lightning

from nhl_lightning.results import NHLWarning

# Drift needs no targets, and a sweep's table reports the rest.
_NEEDLESS = frozenset({"targets", "frozen", "diverged", "overflow", "absent update"})
# These describe one of its many short runs, and would not say which.
_NEEDLESS |= {"stuck", "collapse", "shrunk"}


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back what Lightning would repeat for every run, and give each kind of notice once."""
    held: dict[str, NHLWarning] = {}
    show = warnings.showwarning

    def hold(message: Warning | str, *details: Any) -> None:
        if isinstance(message, NHLWarning):
            held.setdefault(message.kind, message)
        else:
            show(message, *details)

    with ExitStack() as stack, warnings.catch_warnings():
        # A filter cannot see a warning's kind, so let all through and sort them here.
        warnings.simplefilter("always", NHLWarning)
        warnings.showwarning = hold  # type: ignore[assignment]
        for package in (lightning.pytorch, pytorch_lightning):
            warnings.simplefilter("ignore", package.utilities.warnings.PossibleUserWarning)
            logger = logging.getLogger(package.__name__)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield
    for kind, warning in held.items():
        if kind not in _NEEDLESS:
            warnings.warn(warning, stacklevel=4)
