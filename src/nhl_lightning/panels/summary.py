"""The text summary: what was read, start against end, and what was left out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from nhl_lightning.ladder import Ladder
from nhl_lightning.models.parameterisation import LayerSetup
from nhl_lightning.panels.history import History
from nhl_lightning.panels.markdown import bullets, number, table


def layers_section(ladder: Ladder, setups: Sequence[LayerSetup]) -> list[str]:
    kinds = [rung.activation.name + " (weight-tied)" * rung.tied for rung in ladder.rungs]
    if not setups:
        rows = [[str(n), str(r.width), kinds[n - 1]] for n, r in enumerate(ladder.rungs, 1)]
        return [table(["Layer", "Width", "Activation"], rows), bullets(ladder.notes)]
    rows = [
        [str(layer), f"{s.fan_in} → {s.fan_out}", _scale(s.scale), kind, number(s.rate)]
        for layer, (s, kind) in enumerate(zip(setups, [*kinds, "(readout)"], strict=True), 1)
    ]
    notes = list(ladder.notes)
    if any(setup.rate is not None for setup in setups):
        notes.append(
            "The mean-field rate is the flow time that one SGD step covers, momentum aside. "
            "The paper gives every layer the same one."
        )
    notes += [
        f"Layer {layer}'s bias is scaled away: the 1/m divides it too, so it hardly acts. "
        "To keep it, write `fc(h / m)` for `fc(h) / m`."
        for layer, setup in enumerate(setups, 1)
        if setup.bias_scaled_away
    ]
    header = ["Layer", "Inputs → width", "Scale", "Activation", "Mean-field rate"]
    return [table(header, rows), bullets(notes)]


def results_section(history: History, chance: Mapping[int, float], depth: int) -> list[str]:
    first, last = history.points[0], history.points[-1]

    def change(tag: str) -> str:
        ends = [first, last] if len(history.points) > 1 and tag in first else [last]
        return " → ".join(number(point[tag]) for point in ends) if tag in last else ""

    rows = [
        [
            str(layer),
            change(f"alignment/layer_{layer}"),
            number(chance.get(layer)),
            number(last.get(f"drift/layer_{layer}")),
            number(last.get(f"kernel_change/layer_{layer}")),
            change(f"participation_ratio/layer_{layer}"),
            change(f"group_norm/layer_{layer}"),
            change(f"contraction/layer_{layer}"),
        ]
        for layer in range(1, depth + 1)
    ]
    header = ["Layer", "Alignment", "By chance", "Drift", "Kernel change", "Participation ratio"]
    rows = [row for row in rows if any(row[1:])]
    notes = [f"{label}: {change(tag)}." for tag, label in _TOTALS.items() if tag in last]
    if chance:
        notes.append("By chance: the mean alignment that this kernel has with shuffled targets.")
    if "drift/layer_1" in last and len(history.points) > 1:
        notes.append(
            "Drift of order 1 is feature learning; drift near 0 is a lazy or frozen layer."
        )
    steps = dict.fromkeys(map(str, (history.steps[0], history.steps[-1])))
    return [
        f"#### Step {' → step '.join(steps)}",
        table([*header, "Group norm", "Contraction"], rows) if rows else "",
        bullets(notes),
    ]


_TOTALS = {
    "complexity/upper": "NHL complexity, upper bound",
    "bracket/balanced": "Balanced upper bound",
    "bracket/lower": "Lower bound",
    "tangent/alignment": "Alignment of the tangent kernel",
}


def start_section(distances: Sequence[Sequence[float]]) -> list[str]:
    """Each entry is a layer's (distance from its limit, width)."""
    if not distances:
        return []
    rows = [[str(n), number(d), number(m**-0.5)] for n, (d, m) in enumerate(distances, 1)]
    return [
        "#### The start against infinite width",
        table(["Layer", "Distance from the limit", "1/√width"], rows),
        "The first weights look iid Gaussian. The distance is ‖κ - κ∞‖ / ‖κ∞‖ at the start: "
        "finite-width noise, a few times 1/√width, that is there before any learning.",
    ]


def left_out_section(left_out: Mapping[str, str], notices: Sequence[str]) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in left_out.items():
        by_reason[reason].append(f"`{name}`")
    items = [f"{', '.join(names)}: {reason}." for reason, names in by_reason.items()]
    section = ["#### Left out", bullets(items) or "Nothing."]
    return [*section, "#### Notices", bullets(notices)] if notices else section


def _scale(scale: float | None) -> str:
    if scale is None:
        return "reparameterised"
    inverse = 1 / scale if scale else 0.0
    return (
        f"1/{round(inverse)}"
        if inverse > 1.5 and abs(inverse - round(inverse)) < 1e-3
        else number(scale)
    )
