"""Say what a resumed run uses, where its arguments are not those that were saved."""

from collections.abc import Mapping
from typing import Any

from nhl_lightning.results.markdown import literal
from nhl_lightning.tracker.run import Run

#: These belong to the baseline, so the saved ones win.
_KEPT = {"inputs": "probe rows", "targets": "targets", "target": "`target`", "module": "`module`"}
_KEPT |= {"target_code": "`target`", "held_out": "held-out rows"}
_KEPT |= {"mask": "`mask`", "probe_size": "`probe_size`"}
#: These only say what to compute, so the new ones win.
_CHANGED = {
    "p": "group norms jump at this step",
    "layers": "a layer that the baseline lacks gets no drift or change",
    "bias_lr": "the tangent kernel jumps at this step",
}


def compare(run: Run, arguments: Mapping[str, Any]) -> None:
    """Give the notices, and make the run remember the arguments that it now goes on with."""
    before, notices = run.arguments | {"module": run.found.watched.path}, run.notices
    # None leaves the choice open, and older formats did not save every argument.
    unused = (k for k in _KEPT if k in before and arguments.get(k) not in (None, before[k]))
    if kept := list(dict.fromkeys(map(_KEPT.__getitem__, unused))):
        notices.give(
            "kept",
            "The checkpoint's probe and module are kept, with its targets, since its baseline "
            f"belongs to them. Not used: the new {', '.join(kept)}. To use those, choose another "
            "`name`.",
            again=True,
        )
    changes = [
        f"`{key}` is now {literal(arguments[key])} and not {literal(before[key])}, so {effect}"
        for key, effect in _CHANGED.items()
        if key in before and before[key] != arguments[key]
    ]
    if changes:
        notices.give(
            "changed", f"This run uses its new arguments: {'; '.join(changes)}.", again=True
        )
    run.use({key: value for key, value in arguments.items() if key not in _KEPT})


def picks_other_targets(run: Run, arguments: Mapping[str, Any]) -> bool:
    """Whether more rows would come with other targets than those that the run has."""
    before = run.arguments
    return any(before.get(k, arguments[k]) != arguments[k] for k in ("target", "target_code"))
