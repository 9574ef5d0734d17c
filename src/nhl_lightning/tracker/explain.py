"""Give the notices about numbers that are absent, undefined or misleading."""

from nhl_lightning.quantities.context import Context
from nhl_lightning.quantities.undefined import about_targets, doubts
from nhl_lightning.results.markdown import literal
from nhl_lightning.results.notices import Notices
from nhl_lightning.tracker.measurement import Measurement


def explain_undefined(notices: Notices, now: Measurement, step: int) -> None:
    if "diverged" not in notices:
        notices.give_all(doubts(now.context, now.numbers, f" at step {step}", literal))


def explain_targets(notices: Notices, context: Context) -> None:
    if sentences := about_targets(context):
        notices.give("targets", " ".join(sentences))


def explain_absent(notices: Notices, now: Measurement) -> None:
    """For the quantities that were asked for by name, but for those that only lack targets."""
    left_out = now.scalars.left_out
    for name in sorted(now.context.request.by_name & left_out.keys()):
        if not (name.startswith("alignment") and "targets" in notices):
            notices.give(f"absent {name}", f"`{name}` is left out: {left_out[name]}.")
