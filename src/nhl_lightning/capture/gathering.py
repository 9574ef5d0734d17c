"""Fill the probe from the calls of further training steps."""

import torch
from torch import Tensor

from nhl_lightning.capture import doubts
from nhl_lightning.capture.choice import Wishes
from nhl_lightning.capture.step import Step
from nhl_lightning.probe.probe import Probe
from nhl_lightning.tracker.state import State


def gather(wishes: Wishes, state: State, step: Step, resumed: bool) -> None:
    """Add the step's call of the watched module, if it made one."""
    assert state.probe is not None and state.path is not None
    calls = step.candidates(named=True) or step.unheard() * ("unheard" in state.results.notices)
    if not calls or (example := step.example(calls[0], wishes.has_target)) is None:
        return
    if wishes.request.wants_targets:
        state.results.notices.give_all(doubts.about_gathered_targets(state.path, example))
    if not resumed:
        state.gather(example.batch)
    elif new := _unseen(example.call.tensors[0], state.probe):
        state.gather(example.batch.take(new))


def _unseen(rows: Tensor, probe: Probe) -> list[int]:
    """Which rows are new, since a loader that cannot resume starts its epoch again."""
    earlier = [call.tensors[0].to(rows) for call, _ in probe.batches]
    alike = [tensor for tensor in earlier if tensor.shape[1:] == rows.shape[1:]]
    known = torch.cat([*alike, rows[:0]]).reshape(-1, rows[0].numel()).cpu()
    # Where the data itself repeats rows, an unbroken run would have taken them too.
    repeats = len(known) > 0 and len(known.unique(dim=0)) < len(known)
    seen = ((known == row.flatten()).all(1).any() for row in rows.cpu())
    return [index for index, is_seen in enumerate(seen) if repeats or not is_seen]
