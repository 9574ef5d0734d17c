"""Bring the state back from the process that `ddp_spawn` trains in."""

import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch


class SpawnFile:
    """A file, since Lightning brings back nothing of a callback. It lasts until it is read."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"nhl-lightning-{uuid.uuid4().hex}.pt")
        self._home = os.getpid()
        #: When the file that this process last read or wrote was written.
        self._known: int | None = None
        weakref.finalize(self, _remove, self._path, self._home)

    def __deepcopy__(self, memo: Any) -> "SpawnFile":
        return SpawnFile()

    def send(self, state: dict[str, Any]) -> None:
        self._path.unlink(missing_ok=True)
        # For this user alone, since it may hold training data.
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            torch.save(state, file)
        self._known = self._path.stat().st_mtime_ns

    def receive(self) -> dict[str, Any] | None:
        """The state, once in each process. Only the user's own process deletes the file."""
        if not self._path.exists() or self._known == (written := self._path.stat().st_mtime_ns):
            return None
        self._known = written
        state: dict[str, Any] = torch.load(self._path, weights_only=True)
        _remove(self._path, self._home)
        return state


def _remove(path: Path, home: int) -> None:
    if os.getpid() == home:
        path.unlink(missing_ok=True)
