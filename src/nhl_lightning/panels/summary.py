"""The text summary: the diagnosis, what is watched, the verdicts, and start against end."""

import math
import re
from collections import defaultdict

from nhl_lightning.ladder.ladder import number_of
from nhl_lightning.results import Results, verdicts
from nhl_lightning.results.diagnosis import diagnosis_of, scores_in_words
from nhl_lightning.results.evidence import LayerEvidence
from nhl_lightning.results.markdown import bullets, listed, literal, number, table
from nhl_lightning.results.results import Setup

_SENTENCES = {
    verdicts.LEARNING: "is **learning features**",
    verdicts.MEMORISING: "is **memorising**",
    verdicts.WORSE: "is **getting worse**",
    verdicts.NO_GAIN: "has **moved without gain**",
    verdicts.MOVED: "has **moved**",
    verdicts.LAZY: "is **lazy**",
    verdicts.FROZEN: "is **frozen**: its own weights have not moved at all",
    verdicts.DIVERGED: "has **diverged**: its values have blown up",
    verdicts.UNDEFINED: "is **undefined**: its features do not vary now, or did not at the start",
}
#: With more layers, the verdicts go into the table of numbers, and like layers share a row.
_MOST_LISTED = 8
_TOTALS = {
    "complexity/upper": "NHL complexity, upper bound",
    "bracket/balanced": "Balanced upper bound",
    "bracket/lower": "Lower bound",
    "rkhs_norm/product": "Product of the RKHS norms on the probe",
    "tangent/alignment": "Alignment of the tangent kernel",
}
#: In a shorter run, what is done only once outweighs the measurements.
_SHORT_RUN_SECONDS = 5.0


def summary(results: Results) -> str:
    """Markdown. Empty until there is something to say."""
    if not results.setup.watched:
        return "\n\n".join(_notices(results))
    sections = (
        _diagnosis,
        _opening,
        _verdicts,
        _layers,
        _numbers,
        _start,
        _left_out,
        _cost,
        _notices,
    )
    return "\n\n".join(text for section in sections for text in section(results) if text)


def _diagnosis(results: Results) -> list[str]:
    return ["#### Diagnosis", text] if (text := diagnosis_of(results)) else []


def _opening(results: Results) -> list[str]:
    setup = results.setup
    lines = [f"Watching {setup.watched}.", *setup.remarks]
    if setup.rows:
        lines.append(f"Rows: {setup.rows}{setup.rows_from}.")
    if setup.targets:
        lines.append(f"Targets: {setup.targets}{setup.targets_from}.")
    if not len(results.history):
        lines.append("Nothing has been measured yet: the probe was still filling.")
    return [f"#### What {literal(results.history.name)} read", bullets(lines)]


def _verdicts(results: Results) -> list[str]:
    words, evidence, setup = verdicts.verdicts_of(results), results.evidence, results.setup
    if not words:
        return []
    if len(words) <= _MOST_LISTED:
        lines = [
            _sentence(setup.called([p]), word, evidence.layers[p]) for p, word in words.items()
        ]
    else:
        by_word = {word: [p for p in words if words[p] == word] for word in words.values()}
        lines = [f"**{word}**: {setup.called(parts, 6)}." for word, parts in by_word.items()]
    scale = (
        "A score is the share of the targets that a layer's features explain. Feature change runs "
        "from 0, for the features at the start, to 1, for unrelated ones."
    )
    if evidence.no_held_out:
        scale += f" Only held-out scores show whether a change has helped. {evidence.no_held_out}"
    return [f"#### Verdicts at step {evidence.step}", bullets(lines), scale]


def _sentence(subject: str, word: str, layer: LayerEvidence) -> str:
    opening = f"{subject[0].upper()}{subject[1:]} {_SENTENCES[word]}"
    if ":" in _SENTENCES[word]:
        return f"{opening}."
    scores = scores_in_words(layer)
    change = f"its features have changed by {number(layer.change)}"
    return f"{opening}: {change}{f', and its score went {scores}' if scores else ''}."


def _layers(results: Results) -> list[str]:
    setup = results.setup
    kinds = {row.part: row.kind for row in setup.feature_sets}
    # In a chain, a weight layer and the features that it gives share a row.
    chained = {row.part for row in setup.weights if number_of(row.part)}
    features = [
        [_cell(row.part), str(row.width), _name(row.part, row.name), row.kind]
        for row in setup.feature_sets
        if row.part not in chained
    ]
    weights = [
        [
            _cell(row.part),
            f"{row.fan_in} → {row.fan_out}",
            _name(row.part, row.name),
            _scale(row.scale),
            "(readout)"
            if row.role == "readout"
            else kinds[row.part]
            if row.part in chained
            else "",
            number(row.rate),
        ]
        for row in setup.weights
    ]
    header = ["Layer", "Inputs → width", "Name", "Scale", "Activation", setup.rate_heading]
    if len(features) + len(weights) > 2 * _MOST_LISTED:
        features, weights = _merged(features), _merged(weights)
    return [
        "#### Layers" if features or weights else "",
        table(["Layer", "Width", "Name", "Features"], features) if features else "",
        table(header, weights) if weights else "",
        bullets(setup.notes),
    ]


def _merged(rows: list[list[str]]) -> list[list[str]]:
    """One row for those that differ only in their numbers and those of their blocks."""
    groups: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for row in rows:
        layer, size, name, *rest = row
        groups[(_starred(layer), size, _starred(name), *rest)].append(row)
    merged = []
    for (layer, *rest), own in groups.items():
        numbers = [row[0] for row in own] if layer == "*" else []
        label = ", ".join(numbers) if numbers else f"{layer} ({len(own)})"
        if len(numbers) > 3 and int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1:
            label = f"{numbers[0]} to {numbers[-1]}"
        merged.append([label, *rest] if len(own) > 1 else own[0])
    return merged


def _starred(cell: str) -> str:
    return re.sub(r"(?<!\w)\d+(?!\w)", "*", cell, count=1)


def _numbers(results: Results) -> list[str]:
    if (end := results.history.last_step) is None:
        return []
    first, last, chance = results.first, results.last, results.latest.chance
    has_moved = end > results.start_step

    def change(tag: str) -> str:
        ends = [first, last] if has_moved and tag in first else [last]
        return " → ".join(number(point[tag]) for point in ends) if tag in last else ""

    # A shallow model's sentences have the verdicts and the scores.
    words = verdicts.verdicts_of(results) if results.evidence.step == end else {}
    words = words if len(words) > _MOST_LISTED else {}
    parts, notes = _without_steady_weights(_parts(results.setup, last), results)
    rows = [
        [
            _cell(part),
            words.get(part, ""),
            *(change(f"{q}/{part}") if words else "" for q in ("score", "score_held_out")),
            change(f"alignment/{part}"),
            number(chance.get(part)),
            *(
                number(last.get(f"{q}/{part}"))
                for q in ("feature_change", "drift", "kernel_change")
            ),
            *(change(f"{q}/{part}") for q in ("participation_ratio", "group_norm", "contraction")),
            *(number(last.get(f"update/{side}_{part}")) for side in ("own", "inherited")),
        ]
        for part in parts
    ]
    header = ["Layer", "Verdict", "Score", "Held-out score", "Alignment", "By chance"]
    header += ["Feature change", "Drift", "Kernel change", "Participation ratio", "Group norm"]
    header += ["Contraction", "Own update", "Inherited"]
    rows = [row for row in rows if any(row[1:])]
    notes += [f"{label}: {change(tag)}." for tag, label in _TOTALS.items() if tag in last]
    if last.get("complexity/upper") == float("inf") and "complexity/log10_upper" in last:
        notes.append(f"Its logarithm to base 10: {change('complexity/log10_upper')}.")
    if chance:
        notes.append("By chance: the mean alignment that this kernel has with shuffled targets.")
    notes += filter(None, [results.setup.last_weights])
    steps = dict.fromkeys(map(str, (min(results.start_step, end), end)))
    return [
        f"#### Step {' → step '.join(steps)}",
        table(header, rows) if rows else "",
        bullets(notes),
    ]


def _without_steady_weights(parts: list[str], results: Results) -> tuple[list[str], list[str]]:
    """Of many weight layers with only a norm to show, those whose norm changed most, and a note."""
    first, last, sets = results.first, results.last, {r.part for r in results.setup.feature_sets}
    norms = {p: f"group_norm/{p}" for p in parts if p not in sets and f"update/own_{p}" not in last}
    changes = {
        part: abs(last[tag] / first[tag] - 1)
        for part, tag in norms.items()
        if first.get(tag) and math.isfinite(last.get(tag, math.nan))
    }
    if len(changes) <= _MOST_LISTED:
        return parts, []
    ranked = sorted(changes, key=changes.__getitem__, reverse=True)
    steady = [part for rank, part in enumerate(ranked) if rank >= 4 or changes[part] < 0.01]
    note = f"The group norms of {len(steady)} more weight layers changed by at most"
    return [p for p in parts if p not in steady], [f"{note} {number(100 * changes[steady[0]])}%."]


def _parts(setup: Setup, numbers: dict[str, float]) -> list[str]:
    return list(dict.fromkeys([*setup.names, *(tag.partition("/")[2] for tag in numbers)]))


def _start(results: Results) -> list[str]:
    if not (distances := results.setup.distances):
        return []
    rows = [[str(n), number(d), number(m**-0.5)] for n, (d, m) in enumerate(distances, 1)]
    return [
        "#### The start against infinite width",
        table(["Layer", "Distance from the limit", "1/√width"], rows),
        "The first weights look iid Gaussian. The distance is ‖κ - κ∞‖ / ‖κ∞‖ at the start: "
        "finite-width noise, a few times 1/√width, that is there before any learning.",
    ]


def _left_out(results: Results) -> list[str]:
    by_reason = defaultdict(list)
    for name, reason in results.latest.left_out.items():
        by_reason[reason].append(name)
    items = [f"{listed(names, _MOST_LISTED)}: {reason}." for reason, names in by_reason.items()]
    return ["#### Left out", bullets(items) or "Nothing."] if results.setup.rows else []


def _cost(results: Results) -> list[str]:
    measuring, total = results.seconds
    if not total:
        return []
    if total < _SHORT_RUN_SECONDS and measuring > total / 20:
        return ["#### Cost", "Measuring took over 5% of the time, in a run too short to judge by."]
    return ["#### Cost", f"Measuring took {measuring / total:.1%} of the run's {total:.0f} s."]


def _notices(results: Results) -> list[str]:
    texts = [notice.text for notice in results.notices]
    return ["#### Notices", bullets(texts)] if texts else []


def _cell(part: str) -> str:
    return str(number_of(part) or literal(part))


def _name(part: str, name: str) -> str:
    return literal(name) if name and name != part else ""


def _scale(scale: float | None) -> str:
    if scale is None:
        return "reparameterised"
    inverse = 1 / scale if scale else 0.0
    is_whole = 1.5 < inverse < 1e15 and abs(inverse - round(inverse)) < 1e-3
    return f"1/{round(inverse)}" if is_whole else number(scale)
