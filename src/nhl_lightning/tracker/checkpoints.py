"""Find a saved run in a file or a folder, without running any code that it holds."""

import os
import pickle
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch
from fsspec.core import url_to_fs

from nhl_lightning.results import Results
from nhl_lightning.tracker.formats import KERNELS, Finder
from nhl_lightning.tracker.migrations import upgraded
from nhl_lightning.tracker.probe_files import ProbeFiles, folders_to_search
from nhl_lightning.tracker.run import Run

_BEFORE, _AFTER = "NHLMonitor[", "]"
#: Where FSDP's and DeepSpeed's sharded checkpoints, which are folders, keep the callbacks.
_IN_A_SHARDED_ONE = ("meta.pt", "*/*rank_00_model_states.pt")


class SavedRun(NamedTuple):
    name: str
    form: Mapping[str, Any]
    #: The checkpoint that it is from.
    path: str

    def finder(self) -> Finder:
        folders = folders_to_search(self.path, self.form.get("folders", []))
        return partial(ProbeFiles().find, folders)


def state_key(name: str) -> str:
    return f"{_BEFORE}{name}{_AFTER}"


def saved_run(path: str | os.PathLike[str], name: str | None) -> SavedRun:
    """From a checkpoint, or a run's folder, of which it takes the latest checkpoint.

    None for a name takes the only run, or else the one with the default name.
    """
    checkpoint, file = _checkpoint_at(os.path.expanduser(path))
    states = dict(_states(_loaded(file, checkpoint)))
    if not states:
        raise ValueError(
            f"'{checkpoint}' holds no state of an NHLMonitor or a Tracker. Pass a checkpoint that "
            "a Trainer with a monitor saved, without `save_weights_only`."
        )
    name = name or (next(iter(states)) if len(states) == 1 else "nhl")
    if name not in states:
        raise ValueError(f"'{path}' has no monitor named {name!r}. Pass one of: {list(states)}.")
    try:
        form = upgraded(states[name])
        Run(name, "").load({**form, "pieces": dict.fromkeys(form["pieces"], ""), "holds": []})
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise ValueError(f"The monitor's state in '{checkpoint}' is damaged: {error!r}.") from error
    return SavedRun(name, form, checkpoint)


def saved_results(path: str | os.PathLike[str], name: str | None) -> Results:
    """With the kept kernels, where their files are found."""
    saved = saved_run(path, name)
    kernels = {piece: d for piece, d in saved.form["pieces"].items() if piece.startswith(KERNELS)}
    run = Run(saved.name, "")
    run.load({**saved.form, "pieces": kernels}, saved.finder())
    run.notices.withdraw("kernels")
    return run.results


def _checkpoint_at(path: str) -> tuple[str, str]:
    """The checkpoint, and its file that holds the callbacks."""
    files, place = url_to_fs(path)
    if not files.isdir(place):
        return path, path

    def inside(pattern: str) -> list[str]:
        names = (name.removeprefix(place) for name in files.find(place, withdirs=True))
        found = [name for name in names if PurePosixPath(name).match(pattern)]
        return [f"{path.rstrip('/')}{name}" for name in found]

    if shards := [file for pattern in _IN_A_SHARDED_ONE for file in inside(f"/{pattern}")]:
        return path, shards[0]
    checkpoints = [_checkpoint_at(found) for found in inside("*.ckpt")]
    if not checkpoints:
        raise ValueError(f"The folder '{path}' holds no checkpoint. Pass the path of a file.")
    if len(runs := {os.path.dirname(checkpoint) for checkpoint, _ in checkpoints}) > 1:
        raise ValueError(f"'{path}' holds several runs. Pass one of: {', '.join(sorted(runs))}.")
    # Copying a folder changes the times of its files, so those cannot tell the latest.
    return max(checkpoints, key=lambda found: _loaded(*found[::-1]).get("global_step", 0))


class _Inert:
    """Stands in for any class or function that a file names, such as a hyperparameter's."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def _loaded(file: str, checkpoint: str) -> Any:
    files, place = url_to_fs(file)
    with files.open(place, "rb") as source:
        try:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(source)
            source.seek(0)
            # Each needs an object of its own, and only a true dict can be given items.
            stand_ins: list[Any] = [
                ((lambda *_: {}) if n.endswith("defaultdict") else type("Inert", (_Inert,), {}), n)
                for n in names
            ]
            with torch.serialization.safe_globals(stand_ins):
                return torch.load(source, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError(
                f"'{checkpoint}' does not load safely: it holds objects that cannot be passed "
                "over without running code. Save `monitor.state_dict()` alone, and pass that."
            ) from None
        except Exception as error:
            raise ValueError(
                f"'{checkpoint}' is damaged, or is no checkpoint of torch's."
            ) from error


def _states(value: Any, reach: int = 3) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """By name: those of a Trainer's callbacks, and any `Tracker.state_dict()` under any key."""
    if not isinstance(value, Mapping):
        return
    if {"version", "history", "start_step"} <= value.keys():
        yield value["history"].get("name", "nhl"), value
        return
    for key, item in value.items() if reach else ():
        if str(key).startswith(_BEFORE):
            yield key[len(_BEFORE) : -len(_AFTER)], item
        else:
            yield from _states(item, reach - 1)
