"""What the monitor asks of a Trainer. Its private attributes are used here and nowhere else."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor


def steps_taken(trainer: Trainer) -> int:
    """The x axis of the user's own curves. `global_step` doubles with two optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def has_trained(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop.total_batch_idx >= 0


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


def is_epoch_over(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def default_interval(trainer: Trainer) -> int:
    """`barebones` sets `log_every_n_steps` to 0."""
    return trainer.log_every_n_steps or 50  # type: ignore[attr-defined]


def readers_of(trainer: Trainer, prefix: str) -> list[Any]:
    """The callbacks and schedulers that act on a tag with this prefix."""
    candidates = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
    return [item for item in candidates if str(getattr(item, "monitor", "")).startswith(prefix)]


def reads_after_this_batch(trainer: Trainer, reader: Any) -> bool:
    """Whether a reader acts inside the epoch, and not only after validation or at its end."""
    if every := getattr(reader, "_every_n_train_steps", 0):
        return bool(trainer.global_step % every == 0)
    timed = getattr(reader, "_train_time_interval", None) is not None
    return timed or getattr(reader, "interval", "") == "step"


def averages_weights(trainer: Trainer) -> bool:
    """Whether a callback will replace the trained weights when the fit ends."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return any("WeightAveraging" in kind.__name__ for c in callbacks for kind in type(c).__mro__)


def sgd_rates(trainer: Trainer) -> dict[Tensor, float]:
    """The rate of each parameter that SGD trains, before any warm-up or decay."""
    optimizers = [getattr(item, "optimizer", item) for item in trainer.optimizers]
    return {
        parameter: float(group.get("max_lr", group.get("initial_lr", group["lr"])))
        for optimizer in optimizers
        if isinstance(optimizer, torch.optim.SGD)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad
    }


def unsupported_strategy(trainer: Trainer) -> str | None:
    mesh = getattr(trainer.strategy, "_device_mesh", None)
    names = getattr(mesh, "mesh_dim_names", None) or ()
    if mesh is None or "tensor_parallel" not in names or mesh["tensor_parallel"].size() == 1:
        return None
    return (
        f"Tensor parallelism (size {mesh['tensor_parallel'].size()}) is not supported, since each "
        "rank holds only some of the neurons. Use DDP, or FSDP with `tensor_parallel_size=1`."
    )
