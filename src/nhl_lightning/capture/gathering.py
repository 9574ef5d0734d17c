"""Fill the probe from the calls of further training steps."""

from nhl_lightning.capture import doubts
from nhl_lightning.capture.settings import Settings
from nhl_lightning.capture.step import Step
from nhl_lightning.probe.fingerprints import fingerprints, padding_of
from nhl_lightning.probe.probe import Batch, Probe
from nhl_lightning.tracker.run import Run


def gather(settings: Settings, run: Run, step: Step, resumed: bool) -> None:
    """Add the step's call of the watched module, if it made one."""
    calls = step.candidates(named=True) or step.unheard() * ("unheard" in run.notices)
    like, has_target = run.found.probe.batches[0].call, settings.target is not None
    if not calls or not (example := step.example(calls[0], has_target, lambda c: c.laid_as(like))):
        return
    if settings.request.wants_targets:
        run.notices.give_all(doubts.about_gathered_targets(run.found.watched.path or "", example))
    if not resumed:
        run.gather(example.batch)
    elif new := _unseen(example.batch, run.found.probe):
        run.gather(example.batch.take(new))


def _unseen(batch: Batch, probe: Probe) -> list[int]:
    """Which rows are new, since a loader that cannot resume starts its epoch again."""
    padding = padding_of(probe.batches[0].call)
    *earlier, keys = (
        fingerprints(b.call.tensors, padding).tolist() for b in (*probe.batches, batch)
    )
    known = {key for own in earlier for key in own}
    # Where the data itself repeats rows, an unbroken run would have taken them too.
    repeats = len(known) < probe.samples
    return [index for index, key in enumerate(keys) if repeats or key not in known]
