"""The results that a monitor and a tracker both show."""

from abc import ABC, abstractmethod
from collections import Counter

from nhl_lightning.panels.report import results_html
from nhl_lightning.panels.summary import summary
from nhl_lightning.results import History, Notice, Results
from nhl_lightning.results.diagnosis import diagnosis_of
from nhl_lightning.results.verdicts import verdicts_of

_MOST_SHOWN = 6


class Front(ABC):
    @property
    @abstractmethod
    def results(self) -> Results: ...

    @property
    def verdicts(self) -> dict[str, str]:
        """One for each layer at the last scored step, such as {"layer_1": "learning features"}."""
        return verdicts_of(self.results)

    @property
    def diagnosis(self) -> str:
        """A few lines of Markdown: what is wrong, the evidence, and the change to make."""
        return diagnosis_of(self.results)

    @property
    def summary(self) -> str:
        """The diagnosis, what is watched, the verdicts and the main numbers, as Markdown."""
        return summary(self.results)

    @property
    def history(self) -> History:
        """Every scalar at every measured step."""
        return self.results.history

    @property
    def notices(self) -> list[Notice]:
        """The warnings given so far, each with a `kind` and a `text`."""
        return list(self.results.notices)

    def __repr__(self) -> str:
        history, words = self.history, self.verdicts
        shown = [f"name={history.name!r}", f"step={history.last_step}"]
        if len(words) > _MOST_SHOWN:
            counts = Counter(words.values()).most_common()
            shown.append(f"verdicts=<{', '.join(f'{n} {word}' for word, n in counts)}>")
        elif words:
            shown.append(f"verdicts={words}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _repr_html_(self) -> str | None:
        return results_html(self.results).strip() or None
