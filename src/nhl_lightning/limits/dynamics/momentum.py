"""SGD's own steps, for as long as its momentum keeps it away from the flow."""

import torch

from nhl_lightning.limits.dynamics.flow import State, plus
from nhl_lightning.limits.dynamics.problem import SGD
from nhl_lightning.limits.dynamics.stepping import March, Report

#: Momentum lags the flow by about μ / (1 - μ) steps. After this many lags, that no longer shows.
_LAGS = 200


class Descent(March):
    """Takes the optimizer's first steps on the particles, and then follows the flow."""

    _steps = 0
    #: The running means of the velocities: of the state, and of the idle shares.
    _drive: State | None = None
    _idle_drive: State | None = None

    @torch.inference_mode()
    def advance(self, end: float, report: Report) -> None:
        flow, sgd = self.flow, self.flow.problem.sgd
        assert sgd is not None
        while self.time < end and self._steps < _LAGS * sgd.momentum / (1 - sgd.momentum):
            shares, decays = torch.tensor(
                [self._shares, flow.idle_decays], dtype=torch.float64, device="cpu"
            )
            shares, self._idle_drive = _step(sgd, shares, -decays * shares, self._idle_drive)
            self.state, self._drive = _step(sgd, self.state, self._slope, self._drive)
            self._slope, outputs = flow.velocity(self.state)
            self._lowest = float(flow.problem.loss.value(outputs)) + flow.penalty(self.state)
            self._shares, self._steps = shares.tolist(), self._steps + 1
            self.time = self._since = self._steps * sgd.lr
            report(self.time)
        super().advance(end, report)


def _step(sgd: SGD, state: State, velocity: State, drive: State | None) -> tuple[State, State]:
    """The next state and drive."""
    kept = sgd.momentum
    if drive is None:
        # torch does not dampen the first gradient.
        drive = velocity * ((1 - kept) / (1 - sgd.dampening))
    else:
        drive = plus(kept * drive, velocity, 1 - kept, reuse=True)
    move = plus(kept * drive, velocity, 1 - kept) if sgd.nesterov else drive
    return plus(state, move, sgd.lr), drive
