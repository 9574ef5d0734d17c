"""Put what a reading shows about a model into its results."""

from nhl_lightning.ladder import Rung
from nhl_lightning.ladder.ladder import number_of
from nhl_lightning.probe.probe import Probe
from nhl_lightning.quantities.context import Context
from nhl_lightning.quantities.undefined import row_targets
from nhl_lightning.rates.effective import RateReport
from nhl_lightning.results import Results
from nhl_lightning.results.markdown import listed
from nhl_lightning.results.results import FeatureSet, Weights


def describe(results: Results, context: Context, probe: Probe, rates: RateReport) -> None:
    ladder = context.ladder
    feature_sets = [
        FeatureSet(part, rung.name, _kind(rung), rung.width, _own_weights(part, rung, context))
        for part, rung in ladder.feature_sets.items()
    ]
    weights = []
    for part, layer in ladder.weight_layers.items():
        link, setup = layer.link, rates.layers[part]
        sizes = link.fan_in, len(link.matrix)
        weights.append(Weights(part, link.name, layer.role, *sizes, setup.scale, setup.rate))
    results.describe(
        rows=_rows(context, probe),
        targets=_targets(context),
        feature_sets=feature_sets,
        weights=weights,
        rate_heading=rates.heading,
        notes=[*ladder.notes, *rates.notes],
    )


def _kind(rung: Rung) -> str:
    kind = rung.activation.name if rung.kind == "activation" else rung.kind
    return kind + " (weight-tied)" * rung.tied


def _own_weights(part: str, rung: Rung, context: Context) -> list[str]:
    return [part] if number_of(part) and context.ladder.links else list(rung.own_weights)


def _rows(context: Context, probe: Probe) -> str:
    ladder, samples = context.ladder, f"{probe.samples} samples"
    counts = [len(rung.activations) for rung in ladder.feature_sets.values() if rung.tokens > 1]
    if not counts:
        return samples
    positions = f"{max(counts)} positions"
    if probe.first_rows:
        return f"the first {positions}, as when the checkpoint was saved, of {samples}"
    padding = f"{listed(ladder.masks)} marks the padding" if ladder.masks else "no mask was found"
    if context.averaged:
        remarks = f"{padding}; drift uses {positions}"
        return f"each sample's mean over its positions ({remarks}), for {samples}"
    return f"{positions} ({padding}), spread over {samples}"


def _targets(context: Context) -> str:
    if (found := row_targets(context)) is None:
        return "none that fit the rows" if context.targets else "none"
    kind = "numbers" if found.values.is_floating_point() else "classes"
    return (
        kind if found.labelled is None else f"{kind} on the {len(found.values)} rows with a label"
    )
