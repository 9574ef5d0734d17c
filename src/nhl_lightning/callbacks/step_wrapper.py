"""Record a model's calls for just as long as one of the strategy's steps runs."""

from typing import Any

from lightning.pytorch import Trainer

from nhl_lightning._compat import trainer as ask
from nhl_lightning.capture.calls import CallRecorder


class StepWrapper:
    """It stands in for a method of the strategy, so that nothing is on the model outside that."""

    def __init__(self, trainer: Trainer, method: str, recorder: CallRecorder) -> None:
        self._strategy, self._method = trainer.strategy, method
        self._step = getattr(self._strategy, method)
        self._recorder: CallRecorder | None = recorder
        # The compiler would trace the recorder itself.
        if not ask.is_compiled_whole(trainer):
            setattr(self._strategy, method, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._recorder is None:
            return self._step(*args, **kwargs)
        with self._recorder.installed():
            return self._step(*args, **kwargs)

    def remove(self) -> None:
        strategy, method, self._recorder = self._strategy, self._method, None
        # Several monitors' wrappers lie on top of each other, and come off in any order.
        while isinstance(top := getattr(strategy, method), StepWrapper) and top._recorder is None:
            delattr(strategy, method)
            if top._step != getattr(strategy, method):
                setattr(strategy, method, top._step)
