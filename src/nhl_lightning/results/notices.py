"""Tell the user about each kind of trouble once."""

import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Notice(NamedTuple):
    #: A short name that does not change between releases, such as "targets".
    kind: str
    #: Markdown, which may be reworded.
    text: str


class NHLWarning(UserWarning):
    """The `UserWarning` by which a notice reaches the console. Its `kind` is the notice's."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


class Notices:
    """Those given so far. `speaker` starts each warning, and without one there are none."""

    def __init__(self, speaker: str, given: Mapping[str, str] | None = None) -> None:
        self.speaker, self._texts = speaker, dict(given or {})

    def __iter__(self) -> Iterator[Notice]:
        return map(Notice._make, self._texts.items())

    def __contains__(self, kind: object) -> bool:
        return kind in self._texts

    def give(self, kind: str, text: str, *, again: bool = False) -> None:
        """Warn, and keep the text for the summary. `again` replaces an earlier one of its kind."""
        if again or kind not in self._texts:
            self._texts[kind] = text
            if self.speaker:
                warnings.warn(NHLWarning(f"{self.speaker}: {text}", kind), stacklevel=2)

    def withdraw(self, kind: str) -> None:
        self._texts.pop(kind, None)

    def give_all(self, texts: Mapping[str, str]) -> None:
        for kind, text in texts.items():
            self.give(kind, text)
