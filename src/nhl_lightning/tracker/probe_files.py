"""The files beside a run's checkpoints that hold its pieces. Each is named by its digest."""

import os
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress

import torch
from fsspec.core import url_to_fs

from nhl_lightning.tracker.formats import Form, Piece, digest_of


class ProbeFiles:
    def __init__(self) -> None:
        #: The files that this process has written, or has read and found whole.
        self._whole: set[str] = set()

    def write(self, pieces: Iterable[Piece], folder: str) -> None:
        """Those that the folder lacks. A reader sees all of a file or none of it."""
        files, place = url_to_fs(folder)
        for piece in (piece for piece in pieces if piece.digest):
            name = _file_name(piece.name, piece.digest)
            is_known = f"{folder}/{name}" in self._whole and files.exists(f"{place}/{name}")
            if is_known or self.find([folder], piece.name, piece.digest) is not None:
                continue
            files.makedirs(place, exist_ok=True)
            draft = f"{place}/{name}.{uuid.uuid4().hex}.part"
            try:
                with files.open(draft, "wb") as file:
                    torch.save(piece.form(), file)
                files.mv(draft, f"{place}/{name}")
            finally:
                if files.exists(draft):
                    files.rm_file(draft)
            self._whole.add(f"{folder}/{name}")

    def find(self, folders: Iterable[str], piece: str, digest: str) -> Form | None:
        """From the first folder that has it whole."""
        if not re.fullmatch(r"[\w-]+", name := f"{piece}{digest}") or name == piece:
            return None
        for path in (f"{folder}/{_file_name(piece, digest)}" for folder in folders):
            # A damaged file can fail to load in any number of ways.
            with suppress(Exception):
                files, place = url_to_fs(path)
                with files.open(place, "rb") as file:
                    form: Form = torch.load(file, map_location="cpu", weights_only=True)
                if digest_of(form) == digest:
                    self._whole.add(path)
                    return form
        return None


def folders_to_search(checkpoint: str | os.PathLike[str] | None, written: list[str]) -> list[str]:
    """Beside a checkpoint, and then where its probe files were written.

    A checkpoint may be a stranger's, so it cannot send the search to another kind of storage.
    """
    beside = [] if checkpoint is None else [os.path.dirname(str(checkpoint).rstrip("/")) or "."]
    storages = {"", *map(_storage, beside)}
    return [*beside, *(folder for folder in written if _storage(folder) in storages)]


def _storage(path: str) -> str:
    """The protocol and the host or bucket; empty for a local path."""
    found = re.match(r".*(::|://)[^/]*", path)
    return found[0] if found else ""


def _file_name(piece: str, digest: str) -> str:
    return f"nhl-training-data-{piece}-{digest}.pt"
