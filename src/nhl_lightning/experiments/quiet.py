"""Keep many short fits from repeating themselves."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import lightning.pytorch
import pytorch_lightning


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back what Lightning and the monitor would repeat for every run."""
    with ExitStack() as stack, warnings.catch_warnings():
        # Drift needs no targets, and the table reports frozen layers and divergence.
        warnings.filterwarnings("ignore", "NHLMonitor: .*(targets|frozen under SGD|diverged)")
        for package in (lightning.pytorch, pytorch_lightning):
            warnings.simplefilter("ignore", package.utilities.warnings.PossibleUserWarning)
            logger = logging.getLogger(package.__name__)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield
