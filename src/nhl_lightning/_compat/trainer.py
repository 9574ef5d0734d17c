"""What the monitor asks of a Trainer and its callbacks."""

import os
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch import Trainer

from nhl_lightning._compat.names import private

if TYPE_CHECKING:
    Callback = lightning.pytorch.Callback
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """Each package's Trainer tests for its own class with `isinstance`."""


def steps_taken(trainer: Trainer) -> int:
    """The x axis of the user's own curves. `global_step` doubles with two optimizers."""
    return int(private(trainer, "fit_loop.epoch_loop._batches_that_stepped"))


def has_trained(trainer: Trainer) -> bool:
    return bool(private(trainer, "fit_loop.epoch_loop.total_batch_idx") >= 0)


def is_accumulating(trainer: Trainer) -> bool:
    return bool(private(trainer, "fit_loop.epoch_loop._should_accumulate")())


def is_epoch_over(trainer: Trainer) -> bool:
    return bool(private(trainer, "fit_loop.epoch_loop._num_ready_batches_reached")())


def has_processed_the_batch(trainer: Trainer) -> bool:
    """Whether the present batch's step is over, so that only its last hooks remain."""
    progress = private(trainer, "fit_loop.epoch_loop.batch_progress.current")
    return bool(progress.processed == progress.ready)


def is_ending(trainer: Trainer) -> bool:
    """After a batch: whether the fit will train on no other."""
    loop, epochs = trainer.fit_loop, trainer.max_epochs
    if 0 <= trainer.max_steps <= trainer.global_step:
        return True
    if trainer.should_stop and trainer.global_step >= (trainer.min_steps or 0):
        return trainer.current_epoch + is_epoch_over(trainer) >= (loop.min_epochs or 0)
    return (
        epochs is not None and 0 <= epochs <= trainer.current_epoch + 1 and is_epoch_over(trainer)
    )


def runs_on_averaged_weights(trainer: Trainer) -> bool:
    """StochasticWeightAveraging ends with an epoch that only updates BatchNorm's statistics."""
    return bool(private(trainer, "fit_loop._skip_backward"))


def is_compiled_whole(trainer: Trainer) -> bool:
    """Whether `torch.compile` was applied to the LightningModule, and so to its step."""
    return private(trainer, "lightning_module._compiler_ctx") is not None


def default_interval(trainer: Trainer) -> int:
    """`barebones` sets `log_every_n_steps` to 0."""
    return int(private(trainer, "log_every_n_steps")) or 50


def callbacks_named(trainer: Trainer, word: str) -> list[Any]:
    """By the names of their classes, since each of Lightning's packages has its own."""
    callbacks = private(trainer, "callbacks")
    return [c for c in callbacks if any(word in kind.__name__ for kind in type(c).__mro__)]


def saves_after_this_batch(trainer: Trainer, checkpoint: Any) -> bool:
    """Whether a ModelCheckpoint may act inside the epoch, and not only after validation."""
    if every := private(checkpoint, "_every_n_train_steps"):
        return bool(trainer.global_step % every == 0)
    return private(checkpoint, "_train_time_interval") is not None


def checkpoint_folders(trainer: Trainer) -> list[str]:
    folders = [saver.dirpath for saver in callbacks_named(trainer, "ModelCheckpoint")]
    known = [str(folder) for folder in folders if folder] or [trainer.default_root_dir]
    return list(dict.fromkeys(f if "://" in f else os.path.abspath(f) for f in known))


def package_of(trainer: Trainer) -> str:
    """Its name is that of the package's logger too."""
    is_old = isinstance(trainer, pytorch_lightning.Trainer)
    return (pytorch_lightning if is_old else lightning.pytorch).__name__


def has_transfer_hooks(trainer: Trainer) -> bool:
    """Whether the model or its data module has one of its own."""
    holders = trainer.lightning_module, private(trainer, "datamodule")
    names = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
    hooks = (getattr(holder, name) for holder in holders if holder is not None for name in names)
    return any(not str(getattr(hook, "__module__", "")).endswith(".core.hooks") for hook in hooks)


def transferred(trainer: Trainer, batch: Any) -> Any:
    """What a step would be given, if the loader served this batch."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = private(trainer, "lightning_module._on_before_batch_transfer")(batch)
    return trainer.strategy.batch_to_device(batch)


def uses_zero_3(trainer: Trainer) -> bool:
    """DeepSpeed numbers each weight that it has partitioned."""
    weights = trainer.lightning_module.parameters()
    is_named = getattr(trainer.strategy, "zero_stage_3", False)
    return bool(is_named) or any(hasattr(weight, "ds_id") for weight in weights)


def runs_in_a_child_process(trainer: Trainer) -> bool:
    """As under `ddp_spawn`, where the user's own callback object sees no hook."""
    kinds = type(trainer.strategy.launcher).__mro__
    return any(kind.__name__ == "_MultiProcessingLauncher" for kind in kinds)


def tensor_parallel_size(trainer: Trainer) -> int:
    if not any(kind.__name__ == "ModelParallelStrategy" for kind in type(trainer.strategy).__mro__):
        return 1
    return int(private(trainer, "strategy.device_mesh")["tensor_parallel"].size())
