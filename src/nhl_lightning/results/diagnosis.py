"""A few lines on a run: what is wrong, the evidence, and the change to make."""

from collections.abc import Iterator

from nhl_lightning.ladder.ladder import number_of
from nhl_lightning.results import verdicts
from nhl_lightning.results.causes import causes_of
from nhl_lightning.results.evidence import LayerEvidence
from nhl_lightning.results.markdown import bullets, number
from nhl_lightning.results.results import Results

#: The notices about the optimizer, which say what to change.
_ABOUT_RATES = ("frozen", "wrong_optimizer", "flattened_rates", "dropped_decay")
#: A transformer's layers differ by a factor of 4 in their fan-in, and so in their rates.
_SLOWER_BY = 6
_ADVICE = {
    verdicts.MEMORISING: "Check the labels, and then add data, augmentation or weight decay.",
    verdicts.WORSE: "Lower the learning rate, or stop earlier.",
    verdicts.NO_GAIN: "If the validation loss is as low as you need, leave it. If not, check "
    "that the loss depends on the targets, and try a lower learning rate.",
}
_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}


def diagnosis_of(results: Results) -> str:
    """Markdown. Empty until there are verdicts, unless the monitor has had to give up."""
    notices, words = dict(results.notices), verdicts.verdicts_of(results)
    if not words:
        return notices.get("off") or notices.get("version", "")
    if diverged := _with(words, verdicts.DIVERGED):
        return bullets([f"{_are(results, diverged, 'has')} **diverged**. Lower the learning rate."])
    causes = causes_of(results)
    about_rates = [notices[kind] for kind in _ABOUT_RATES if kind in notices]
    faults = [*_harm(results, words, advises=not causes), *causes.values(), *about_rates]
    faults += [notices["front"]] if "front" in notices else []
    slow, code = ("", "") if causes or about_rates else _slow_layers(results, words)
    lines = [*faults, slow] if slow else faults
    rest = list(_the_rest(results, words, is_healthy=not lines))
    blocks = [bullets(lines), code, bullets(rest)] if code else [bullets([*lines, *rest])]
    return "\n\n".join(filter(None, blocks))


def _harm(results: Results, words: dict[str, str], advises: bool) -> Iterator[str]:
    for word, advice in _ADVICE.items():
        if parts := _with(words, word):
            subject = _are(results, parts, "has" if word == verdicts.NO_GAIN else "is")
            sentence = f"{subject} **{word}**: {_scores(results, parts)}."
            # A later layer's harm explains an earlier one's lack of gain.
            yield f"{sentence} {advice}" if advises else sentence
            advises = False


def _slow_layers(results: Results, words: dict[str, str]) -> tuple[str, str]:
    """The still layers whose effective rate is far behind the fastest, and the code for a fix."""
    setup, layers = results.setup, results.evidence.layers
    rates = {row.part: row.rate for row in setup.weights if row.rate}
    own = {
        row.part: max((rates.get(weight, 0.0) for weight in row.own_weights), default=0.0)
        for row in setup.feature_sets
    }
    fastest = max(rates, key=rates.__getitem__, default="")
    still = (p for p in _with(words, verdicts.LAZY, verdicts.MOVED) if layers[p].is_still)
    slow = [part for part in still if 0 < _SLOWER_BY * own[part] <= rates.get(fastest, 0.0)]
    if not slow or setup.starts_trained:
        return "", ""
    word = "**lazy**" if {words[part] for part in slow} == {verdicts.LAZY} else "nearly still"
    first, its = slow[0], "its" if len(slow) == 1 else "the first one's"
    text = (
        f"{_are(results, slow)} {word}: {its} features have changed by only "
        f"{layers[first].change:.2g}, and its {setup.rate_heading.lower()} is "
        f"{number(own[first])}, against {number(rates[fastest])} in {setup.called([fastest])}. "
    )
    if setup.optimizer not in _OPTIMIZERS or not all(map(number_of, rates)):
        return f"{text}Give it a higher rate of its own, or see `mean_field_param_groups`.", ""
    # Under SGD the readout's rate is far too high for the layers before it.
    rate = 0.1 if setup.optimizer == "sgd" else min(rates[fastest], 1.0)
    code = (
        "from nhl_lightning import mean_field_init_, mean_field_param_groups",
        "mean_field_init_(net, inputs)",
        f'groups = mean_field_param_groups(net, inputs, {rate:.2g}, optimizer="{setup.optimizer}")',
        f"optimizer = torch.optim.{_OPTIMIZERS[setup.optimizer]}(groups)",
    )
    return f"{text}Give every layer the same one:", "\n".join(["```python", *code, "```"])


def _the_rest(results: Results, words: dict[str, str], is_healthy: bool) -> Iterator[str]:
    evidence, all_is_well = results.evidence, "Nothing needs fixing. " * is_healthy
    learning, frozen = _with(words, verdicts.LEARNING), _with(words, verdicts.FROZEN)
    moving = [p for p in words if p not in frozen and not evidence.layers[p].is_still]
    if learning:
        subject = _are(results, learning)
        yield f"{all_is_well}{subject} **learning features**: {_scores(results, learning)}."
    elif len(frozen) == len(words):
        yield "No layer's weights have moved. If they should, check the optimizer and its rate."
    elif evidence.no_held_out and moving:
        subject = _are(results, moving, "has")
        yield f"{subject} **moved**, which may or may not have helped. {evidence.no_held_out}"
    elif is_healthy and moving:
        opening = all_is_well if results.setup.starts_trained else "No fault shows. "
        yield (
            f"{opening}{_are(results, moving, 'has')} **moved**, by too little gain or loss to "
            f"tell from noise: {_scores(results, moving)}."
        )
    elif is_healthy and results.setup.starts_trained:
        yield f"{all_is_well}The features have hardly changed, as is usual in a gentle fine-tune."
    elif is_healthy:
        yield (
            "The features have hardly changed. No layer's rate lags, so nothing needs fixing "
            "there; to move them, train for longer or raise the learning rate."
        )
    if frozen and len(frozen) < len(words) and not evidence.untrained:
        yield f"{_are(results, frozen)} **frozen**, which is fine if you meant it."


def scores_in_words(layer: LayerEvidence) -> str:
    """Such as "0.10 → 0.50 on training rows and 0.10 → 0.45 on held-out ones"."""
    sets = (layer.training, "training rows"), (layer.held_out, "held-out rows")
    return " and ".join(f"{scores} on {rows}" for scores, rows in sets if scores)


def _scores(results: Results, parts: list[str]) -> str:
    whose = "its" if len(parts) == 1 else "the last one's"
    layer = results.evidence.layers[parts[-1]]
    if scores := scores_in_words(layer):
        return f"{whose} score went {scores}"
    return f"{whose} features have changed by {number(layer.change)}"


def _with(words: dict[str, str], *wanted: str) -> list[str]:
    return [part for part, word in words.items() if word in wanted]


def _are(results: Results, parts: list[str], verb: str = "is") -> str:
    names = results.setup.called(parts)
    verb = verb if len(parts) == 1 else {"is": "are", "has": "have"}[verb]
    return f"{names[0].upper()}{names[1:]} {verb}"
