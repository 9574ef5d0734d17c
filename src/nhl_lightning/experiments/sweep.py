"""Train a module briefly at several widths or depths, to see how each layer scales."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm.auto import tqdm

from nhl_lightning.callbacks import NHLMonitor
from nhl_lightning.experiments.gathering import gathered
from nhl_lightning.experiments.quiet import quiet
from nhl_lightning.experiments.trial import Trial, run_trial
from nhl_lightning.experiments.verdicts import WidthSweep
from nhl_lightning.experiments.weights import LEAST_WIDTHS
from nhl_lightning.functional.inputs import require_counts

__all__ = ["WidthSweep", "width_sweep"]

_QUANTITIES = ("drift", "update")


def width_sweep(
    make_module: Callable[[int], Any],
    widths: Iterable[int],
    dataloader: Any,
    *,
    steps: int,
    seeds: int = 3,
    probe: Any = None,
    module: str | None = None,
    trainer_options: Mapping[str, Any] | None = None,
) -> WidthSweep:
    """Train `make_module(width)` for `steps` steps at each width and seed, and judge each layer.

    `make_module` returns a new LightningModule, which trains with its own loss and optimizers on
    `dataloader` (or a LightningDataModule). Let the widths span a factor of 8 or more. For a depth
    sweep, let `make_module` take the number of blocks, and pass those numbers as `widths`. A few
    steps show wrong rates, and printing the result gives the fix; to confirm that layers learn
    features, give it enough steps for the loss to fall clearly. `probe` and `module` are those of
    `NHLMonitor`, and `trainer_options` go to each Trainer, for precision or gradient clipping.
    Nothing is written to disk, and the global random generators are left as they were.
    """
    sizes, data = _checked_widths(widths), _as_loader(dataloader)
    require_counts(steps=steps, seeds=seeds)
    _check_maker(make_module)
    trials: dict[tuple[int, int], Trial] = {}
    parameters: dict[int, int] = {}
    base = None
    # Logits level off once the loss has fallen, so they are judged at the first measured step.
    early = max(min(steps, 5), steps // 10)
    with isolate_rng(), quiet():
        for seed, width in tqdm(list(product(range(seeds), sizes)), "width sweep", leave=False):
            _seed(seed)
            model = make_module(width)
            monitor = NHLMonitor(
                probe, module=module, every_n_steps=early, quantities=_QUANTITIES, strict=True
            )
            # Again, so that every width sees the same batches.
            _seed(seeds + seed)
            options = trainer_options or {}
            trials[width, seed], layout = run_trial(model, data, monitor, steps, options, base)
            base = base or layout
            parameters[width] = sum(parameter.numel() for parameter in model.parameters())
            _require_growth(parameters)
    name = getattr(make_module, "__name__", "")
    by_size = [[trials[width, seed] for seed in range(seeds)] for width in sizes]
    return gathered(sizes, by_size, name if name.isidentifier() else "make_module")


def _checked_widths(widths: Iterable[int]) -> tuple[int, ...]:
    given = np.array(list(widths) if isinstance(widths, Iterable) else [widths])
    sizes = tuple(np.unique(given).tolist())
    if len(sizes) < LEAST_WIDTHS or given.dtype.kind not in "iu" or sizes[0] < 1:
        raise ValueError(
            f"`widths` is {given.tolist()}. Pass at least three different whole numbers, such as "
            "[64, 256, 1024]: two points cannot show whether they lie on a line."
        )
    return sizes


def _check_maker(make_module: Any) -> None:
    if isinstance(make_module, torch.nn.Module) or not callable(make_module):
        raise TypeError(
            f"`make_module` is a {type(make_module).__name__}. "
            "Pass a function that takes a width and returns a new LightningModule."
        )


def _as_loader(data: Any) -> Any:
    unbatched = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if unbatched or isinstance(data, Iterator | Tensor | np.ndarray | tuple):
        raise TypeError(
            f"`dataloader` is a {type(data).__name__} that does not give batches again for each "
            "run. Pass a DataLoader, a LightningDataModule or a list of batches."
        )
    # Lightning would take a list of batches for several loaders.
    if isinstance(data, list) and not any(isinstance(item, DataLoader) for item in data):
        return DataLoader(cast(Dataset[Any], data), batch_size=None)
    return data


def _require_growth(parameters: dict[int, int]) -> None:
    """One network at every width would have a flat drift, and so pass for learning features."""
    if len(set(parameters.values())) < len(parameters):
        raise ValueError(
            f"Different widths gave equally many parameters: {parameters}. "
            "Let `make_module` build its hidden layers from its argument."
        )


def _seed(seed: int) -> None:
    # `seed_everything` would also leave the seed in the environment.
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
