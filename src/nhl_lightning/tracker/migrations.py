"""Every released format of a saved run, as the present one."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from nhl_lightning.results import Results
from nhl_lightning.results.evidence import Evidence
from nhl_lightning.results.markdown import literal
from nhl_lightning.results.results import Latest
from nhl_lightning.results.verdicts import motion
from nhl_lightning.tracker import held_out
from nhl_lightning.tracker.saved_probes import checksum

#: Raise this with any change to the saved form, and convert the older one below.
VERSION = 3


def upgraded(form: Mapping[str, Any]) -> Mapping[str, Any]:
    if (version := form.get("version")) not in range(1, VERSION + 1):
        raise ValueError(
            f"The checkpoint's monitor state has format {version}, and this release reads up "
            f"to {VERSION}. Upgrade nhl_lightning, or give the monitor another `name`."
        )
    for convert in (_from_format_1, _from_format_2)[form["version"] - 1 :]:
        form = convert(form)
    return form


def _from_format_1(old: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 had one input tensor, numbered layers, a thinned history and the first positions."""
    results = Results.empty("", "")
    for step, point in zip(old["history"]["steps"], old["history"]["points"], strict=True):
        results.add(step, point, Latest())
    watched = f"{literal(old['path'])}, as in the checkpoint" if old["path"] else ""
    results.describe(watched=watched, distances=old["distances"])
    inputs, baseline = old["inputs"], old["baseline"]
    sampling: dict[str, Any] = {"rows": 256, "batch_size": 1 if inputs is None else len(inputs)}
    if baseline is not None:
        sampling |= {"rows": max(rows for rows, _ in baseline["shapes"]), "first_rows": True}
        layers = {number: [*values, None] for number, values in baseline["layers"].items()}
        baseline = {**baseline, "layers": layers, "weights": {}}
    arguments: dict[str, Any] = {
        "inputs": checksum([inputs]),
        "targets": checksum([old["targets"]]),
    }
    if baseline is not None and len(baseline["layers"]) == len(baseline["shapes"]):
        arguments["layers"] = None
    kept = {key: old[key] for key in ("notices", "start_step")}
    added = {"training": {}, "unmoved": None, "sampling": sampling, "arguments": arguments}
    changed = {"baseline": baseline, "step": results.history.last_step or old["start_step"]}
    return {**old, **results.saved(), **kept, **added, **changed}


def _from_format_2(old: Mapping[str, Any]) -> dict[str, Any]:
    """Format 2 held all its data, had no scores, and kept a short fit's results apart."""
    new = {**old, **old.get("closed_early", {}), "evidence": asdict(Evidence()), "at_start": {}}
    steps = new["history"]["steps"].tolist()
    new["earlier_until"] = max((step for step in steps if step < new["start_step"]), default=-1)
    results = Results.from_saved(new, new["history"]["name"], "")
    layers = motion(results, results.last, results.latest)
    evidence = Evidence(results.history.last_step or 0, layers, held_out.NO_START)
    keys = {"rows": "inputs", "weights": "start_weights", "start": "baseline"}
    holds = [piece for piece, key in keys.items() if old[key] is not None]
    is_filling = old["baseline"] is None and old["start_weights"] is not None
    return new | {
        "version": 3,
        "evidence": asdict(evidence),
        "pieces": dict.fromkeys(holds, ""),
        "holds": holds,
        "wanted": (0 if old["full"] else old["wanted"]) if is_filling else None,
        "checked_step": old["step"],
        "start_counters": {},
        "start": [],
        "unmoved": old["unmoved"]
        and {part: sums[:, None] for part, sums in old["unmoved"].items()},
        "layout": {},
        "is_supervised": True,
        "awaits_held_out": False,
        "no_held_out": held_out.NO_START,
    }
