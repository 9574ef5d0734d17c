"""Find the module to watch and fill the probe, from what the training step does."""

import math
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor, nn

from nhl_lightning.callbacks import paths
from nhl_lightning.callbacks.batches import inputs_in, source_in, targets_in
from nhl_lightning.callbacks.notices import is_out_of_memory, notify
from nhl_lightning.callbacks.settings import Settings
from nhl_lightning.callbacks.state import State
from nhl_lightning.callbacks.taps import Call, Taps, untapped
from nhl_lightning.callbacks.weights import copy_weights
from nhl_lightning.functional.precision import moved
from nhl_lightning.ladder import LadderError
from nhl_lightning.panels.markdown import literal
from nhl_lightning.quantities.arguments import check_layers
from nhl_lightning.reader.checks import settle
from nhl_lightning.reader.guard import has_lazy_layers, modules_of
from nhl_lightning.reader.read import read

_TRIAL_ROWS = 16


class Capture:
    """Listens to one training batch. `plain` is the model itself, unless that is sharded."""

    def __init__(
        self,
        settings: Settings,
        state: State,
        plain: nn.Module,
        batch: Any,
        resumed: bool,
        leads: bool,
    ) -> None:
        self._settings, self._state, self._plain = settings, state, plain
        self._batch, self._resumed, self._leads = batch, resumed, leads
        self._targets = None if settings.probe else targets_in(batch, settings.target)
        self._taps: Taps | None = None
        self._served = False
        #: Why each candidate was passed over, outermost first.
        self.errors: list[Exception] = []

    def listen(self, root: nn.Module, strategy: Any) -> None:
        state, named = self._state, self._settings.module
        if state.start_weights is None:
            state.start_weights = copy_weights(self._plain, paths.owner_of(self._plain, named))
        wanted = state.path or named
        points = [
            (path, module, name)
            for path, module, name in paths.entry_points(root)
            if (_is_call_of(wanted, path, name) if wanted else _may_be_deep(module))
        ]
        self._taps = Taps(points, self._settings.probe_size, self._hear)
        self._taps.attach(strategy)
        if named and state.path is None and self._settings.probe:
            self._try_unheard(named)

    def stop(self) -> None:
        if self._taps is not None:
            self._taps.detach()

    def finish(self) -> None:
        """After the step: where nothing was heard, try the model's own `forward` on the batch."""
        state, named = self._state, self._settings.module
        self._raise_if_named()
        if state.path is None and named in (None, "forward") and paths.has_forward(self._plain):
            self._try_unheard("forward")
        elif not (state.full or self._served) and "unheard" in state.notices:
            self._take_unheard()

    @property
    def memory_error(self) -> Exception | None:
        return next(filter(is_out_of_memory, self.errors), None)

    def _hear(self, calls: list[Call]) -> None:
        state, settings = self._state, self._settings
        for call in calls:
            if self._served or not (call.returns_rows or settings.module):
                continue
            if state.path is not None and (settings.probe is None or state.full):
                self._serve(call)
                continue
            path = settings.module or call.path
            rows = self._explicit_rows(call) if settings.probe else call.rows
            if self._adopt(path, rows):
                self._serve(call)
            self._raise_if_named()

    def _raise_if_named(self) -> None:
        named = self._settings.module
        if not named or self._state.path or not self.errors or self.memory_error:
            return
        # Other ranks only join in refusing the model; their own trouble must not end the fit.
        if self._leads or isinstance(self.errors[-1], LadderError):
            error = self.errors[-1]
            raise LadderError(f"`module={named!r}` cannot be watched: {error}") from error

    def _adopt(self, path: str, rows: Tensor) -> bool:
        """Watch `path` from now on if it reads as an MLP with trainable weights."""
        settings, state = self._settings, self._state
        try:
            with untapped(), paths.muted(self._plain):
                reading = read(paths.resolve(self._plain, path), rows[:_TRIAL_ROWS])
            settle(reading.checks)
            if not (reading.trainable or settings.module):
                raise LadderError(f"The weights of {path!r} are all frozen.")
        except Exception as error:
            self.errors.append(error.with_traceback(None) if is_out_of_memory(error) else error)
            return False
        check_layers(settings.layers, reading.ladder.depth)
        owner = paths.owner_of(self._plain, path)
        # Lazy layers had no weights before the step.
        state.start_weights = copy_weights(self._plain, owner, state.start_weights)
        state.path = path
        tokens = min(rung.tokens for rung in reading.ladder.rungs)
        state.wanted = math.ceil(settings.probe_size / tokens)
        if settings.probe:
            device = reading.ladder.probe.device
            targets = settings.probe.targets
            state.inputs, state.full = moved(rows, device), True
            state.targets = None if targets is None else moved(targets, device)
        return True

    def _try_unheard(self, path: str) -> None:
        probe = self._settings.probe
        rows = probe.inputs if probe else inputs_in(self._batch, self._targets)
        if rows is None or has_lazy_layers(modules_of(paths.resolve(self._plain, path))):
            return
        if self._adopt(path, rows) and probe is None:
            text = "`training_step` was not seen to call `forward`, which is watched on the batch's"
            fix = "If the step prepares its inputs first, pass prepared rows as `probe=`."
            notify(self._state, "unheard", f"{text} inputs as they come. {fix}")
            self._take_unheard()

    def _take_unheard(self) -> None:
        if (rows := inputs_in(self._batch, self._targets)) is not None:
            self._serve(Call("forward", rows[: self._settings.probe_size].detach().clone(), rows))

    def _explicit_rows(self, call: Call) -> Tensor:
        """The user's probe, flattened or cast as the step did its own batch."""
        assert self._settings.probe is not None
        inputs, source = self._settings.probe.inputs, source_in(self._batch, call.passed)
        if source is None or len(source) != len(call.passed):
            return inputs
        if inputs.squeeze().shape[1:] == source[0].squeeze().shape:
            inputs = inputs.reshape(-1, *call.rows.shape[1:])
        return inputs.to(call.rows.dtype) if not inputs.is_floating_point() else inputs

    def _serve(self, call: Call) -> None:
        state, self._served = self._state, True
        if not self._leads:
            return
        if self._settings.probe is None:
            self._append(call)
        elif source_in(self._batch, call.passed) is None:
            text = f"`training_step` changes its inputs before they reach {literal(state.path)}"
            notify(state, "pairing", f"{text}, but the probe goes in as it is. Prepare it alike.")

    def _append(self, call: Call) -> None:
        state, size = self._state, self._state.wanted
        rows, targets = call.rows, _one_for_each(self._targets, len(call.passed))
        if targets is not None:
            targets = targets[: len(rows)].detach().to(rows.device, copy=True)
            if self._settings.wants_targets and source_in(self._batch, call.passed) is None:
                text = f"The rows that reach {literal(state.path)} are not simply the batch's"
                fix = "If the step mixes or reorders rows, pass `probe=(inputs, targets)`."
                notify(
                    state, "pairing", f"{text}, so their pairing with its targets is assumed. {fix}"
                )
        if state.inputs is not None:
            if state.inputs.shape[1:] != rows.shape[1:]:
                # Sequences of another length cannot join the probe.
                return
            if self._resumed:
                new = _unseen(rows, state.inputs)
                rows, targets = rows[new], None if targets is None else targets[new]
            rows = torch.cat([state.inputs, rows])
            both = targets is not None and state.targets is not None
            targets = torch.cat([state.targets, targets]) if both else None  # type: ignore[list-item]
        state.inputs, state.targets = rows[:size], None if targets is None else targets[:size]
        state.full = len(rows) >= size


def _unseen(rows: Tensor, probe: Tensor) -> Tensor:
    """Which rows are new, since a loader that cannot resume starts its epoch again."""
    known = probe.reshape(len(probe), -1)
    repeated = torch.stack([(known == row.flatten()).all(1).any() for row in rows])
    # Where the data itself repeats rows, an unbroken run would have taken them too.
    return ~repeated | (len(known.unique(dim=0)) < len(known))


def _one_for_each(targets: Tensor | None, rows: int) -> Tensor | None:
    """Targets with one entry a row, also where the step has folded tokens into the rows."""
    sizes = [] if targets is None else list(accumulate(targets.shape, mul))
    return targets.flatten(0, sizes.index(rows)) if targets is not None and rows in sizes else None


def _is_call_of(wanted: str, path: str, attribute: str) -> bool:
    return paths.plain_name(wanted) in (path, f"{path}.{attribute}")


def _may_be_deep(module: nn.Module) -> bool:
    """torch's own layers, such as `nn.Linear`, hold no MLP unless they have children."""
    return bool(module._modules) or not type(module).__module__.startswith("torch.nn.modules")
