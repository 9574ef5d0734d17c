"""Say what is wrong with a sweep's matrices, and how to put it right, in words and as code."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nhl_lightning.experiments.weights import THRESHOLD, WeightScaling

_TWO_CALLS = """from nhl_lightning import transfer_init_, transfer_rates_

# Once, before you set the run's seed:
base = {base}{path}

# On each new model, outside its __init__:
transfer_init_(model{path}, inputs, base=base)

# In configure_optimizers, on one optimizer or a list, before any scheduler gets them:
transfer_rates_(optimizer, self{path}, inputs, base=base)"""
_SPLIT_GROUPS = """\
# In configure_optimizers, for each optimizer, before any scheduler gets it:
factors = {{self.get_parameter(name): f for name, f in self.rate_factors.items()}}
optimizer.param_groups = [
    {{**group, "params": [p], "lr": group["lr"] * factors.get(p, 1){decay}}}
    for group in optimizer.param_groups
    for p in group["params"]
]"""
_DECAY = ',\n     "weight_decay": group.get("weight_decay", 0) / factors.get(p, 1)'

Layers = Sequence[WeightScaling]
Factors = dict[WeightScaling, str]


class Context(NamedTuple):
    """What a sweep knows of its modules as a whole."""

    #: What it varies: "width", "depth", or "size" for both.
    axis: str = "width"
    #: The name of what makes a module, and the path of what was watched in it.
    maker: str = "make_module"
    path: str = "forward"
    #: Why the two calls of a transfer would refuse the models, or would not suit their optimizers.
    refusal: str | None = None
    obstacle: str | None = None
    #: The trained matrices that were not judged.
    unchecked: tuple[str, ...] = ()


def rate_verdict(layer: WeightScaling, axis: str) -> str:
    if layer.too_fast or layer.too_slow:
        large = {"width": "wide", "depth": "deep"}.get(axis, "large")
        return f"too {'high' if layer.too_fast else 'low'} when {large}"
    if layer.frozen or layer.idle:
        return "frozen" if layer.frozen else "zero"
    if not layer.has_right_rate:
        return "not known"
    return "right" if layer.measured is None else "right, as measured"


def checks(layers: Layers, context: Context) -> list[str]:
    """On each readout's start and on its logits, and on what could not be checked."""
    lines, axis = [], context.axis
    for layer in (layer for layer in layers if layer.role == "readout"):
        start = f"too large by {axis}^{layer.start_excess:g}" if layer.start_excess else "right"
        growth = layer.update_exponent
        logits = f"they grow with the {axis}" if growth > THRESHOLD else "they do not grow"
        logits = f"first move like {axis}^{growth:+.2f}, so {logits}"
        lines += [
            f"The start of the readout, layer {layer.label}, is "
            f"{'not known' if layer.stored is None else start}.",
            f"Its logits {'were not measured' if math.isnan(growth) else logits}.",
        ]
    if refuted := [layer for layer in layers if layer.measured is not None]:
        lines += [
            f"The steps of layer {layer.label} go like {axis}^{layer.measured:+.2f}, where its "
            f"rate says {layer.expected:+.2f}."
            for layer in refuted
        ]
        lines.append(
            "So these rates get no fix. The cause may be gradients that are scaled or clipped, "
            "Adam's eps, or rounding."
        )
    if axis != "width" and context.refusal:
        lines.append(f"No rates are known. {context.refusal}")
    elif any(rate_verdict(x, axis) == "not known" and x.measured is None for x in layers):
        lines.append(
            "Rates are known only for plainly stored weights under SGD, Adam, AdamW and Muon. "
            "Nothing is claimed about the others."
        )
    if context.unchecked:
        lines.append(
            f"Trained, but not checked: {', '.join(context.unchecked)}. "
            "To sweep another network, name it with `module=`."
        )
    return lines


def prescription(layers: Layers, context: Context) -> list[str]:
    """The lines that follow the checks."""
    tied = [layer for layer in layers if layer.stored is not None and layer.stored.is_tied]
    free = [layer for layer in layers if layer not in tied]
    axis, smallest, is_stalled = context.axis, layers[0].widths[0], _is_stalled(layers, context)
    rates = {
        layer: _factor(axis, 1 if is_stalled else smallest, round(layer.rate_exponent, 2))
        for layer in free
        if layer.too_fast or layer.too_slow
    }
    refuted = {x.stored.optimizer for x in layers if x.stored and x.measured is not None}
    # Under SGD another start changes every gradient, and with them the steps that were level.
    too_large = [layer for layer in layers if layer.start_excess and "sgd" not in refuted]
    starts, logits = (
        {x: _factor(axis, smallest, -x.start_excess) for x in some if x in too_large}
        for some in (free, tied)
    )
    words = [*_in_words("rate", rates), *_in_words("starting weights", starts)]
    words += [
        f"- Multiply the logits by {factor}: layer {layer.label} is tied to an embedding."
        for layer, factor in logits.items()
    ]
    if not words:
        is_checked = all(layer.has_right_rate and not layer.start_excess for layer in layers)
        praise = "Each weight layer's rate and start scales as it should."
        return [praise] if is_checked and not context.unchecked else []
    if not (refuted or is_stalled or context.refusal or context.obstacle):
        return ["", "Fix:", *words, "", *_two_calls(context, smallest)]
    if axis != "width":
        return ["", "Fix:", *words, "Do the same in every block."]
    alternative = [] if refuted or tied else _alternative(layers)
    return ["", "Fix:", *words, *_indented(_code(rates, starts)), *alternative]


def _in_words(what: str, factors: Factors) -> list[str]:
    """One sentence for each factor."""
    labels = defaultdict(list)
    for layer, factor in factors.items():
        labels[factor].append(layer.label)
    return [
        f"- Multiply the {what} of layer{'s' * (len(names) > 1)} {', '.join(names)} by {factor}."
        for factor, names in labels.items()
    ]


def _factor(axis: str, base: int, exponent: float) -> str:
    return f"{axis if base == 1 else f'({axis} / {base})'} ** {exponent:g}"


def _is_stalled(layers: Layers, context: Context) -> bool:
    """Whether every rate is too low, so that the narrowest network hardly trains either.

    The fix then raises its rates as well, unless one step would move a layer by more than 1.
    """
    narrowest = layers[0].widths[0]
    return context.axis == "width" and all(
        layer.too_slow and float(layer.rate[0, 0]) * narrowest**layer.rate_exponent <= 1 + 1e-6
        for layer in layers
        if not math.isnan(layer.rate_exponent)
    )


def _two_calls(context: Context, smallest: int) -> list[str]:
    path = "" if context.path == "forward" else f".{context.path}"
    if not all(map(str.isidentifier, context.path.split("."))):
        path = f".get_submodule({json.dumps(context.path)})"
    return [
        f"Two calls do all of this, and leave {context.axis} {smallest} as it is. "
        f"`inputs` is a small batch for `model{path}`.",
        *_indented(_TWO_CALLS.format(path=path, base=f"{context.maker}({smallest})")),
    ]


def _indented(code: str) -> list[str]:
    return ["", *(f"    {line}".rstrip() for line in code.splitlines())] if code else []


def _code(rates: Factors, starts: Factors) -> str:
    lines = [
        f"self.get_parameter({json.dumps(layer.stored.parameter)}).data *= {factor}"
        for layer, factor in starts.items()
        if layer.stored is not None
    ]
    if stored := {layer.stored: factor for layer, factor in rates.items() if layer.stored}:
        entries = (f"    {json.dumps(m.parameter)}: {factor}," for m, factor in stored.items())
        # Adam adds its decay to the gradient, whose size it ignores.
        decays = any(matrix.decays and matrix.optimizer != "adam" for matrix in stored)
        split = _SPLIT_GROUPS.format(decay=_DECAY * decays)
        lines += ["self.rate_factors = {", *entries, "}", "", split]
    return "\n".join(["# At the end of the LightningModule's __init__:", *lines]) if lines else ""


def _alternative(layers: Layers) -> list[str]:
    kinds = {layer.stored and layer.stored.optimizer for layer in layers}
    # Under SGD, those groups leave alone whatever comes before a chain.
    is_first = [layer.role == "first" for layer in layers]
    has_front = any(is_first[1:]) or (is_first[0] and layers[-1].role == "other")
    if len(kinds) != 1 or not kinds <= {"sgd", "adam", "adamw"} or ("sgd" in kinds and has_front):
        return []
    return [
        "",
        "Or call `mean_field_init_(module, inputs)`, and build the optimizer from",
        f'`mean_field_param_groups(module, inputs, lr, optimizer="{kinds.pop()}")`.',
    ]
