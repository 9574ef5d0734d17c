"""Which pictures and text a run's loggers get at one step."""

from collections.abc import Collection, Mapping

from nhl_lightning.panels.overview import overview
from nhl_lightning.panels.pictures import layer_pictures
from nhl_lightning.panels.summary import summary
from nhl_lightning.panels.verdicts import verdicts_card
from nhl_lightning.panels.writer import Panel
from nhl_lightning.results import Results
from nhl_lightning.results.sketches import Sketch


def panels_at(
    results: Results,
    quantities: Collection[str],
    sketches: Mapping[str, Sketch],
    step: int,
    is_first: bool,
    with_overview: bool,
) -> dict[str, Panel]:
    """By tag."""
    name = results.history.name
    layers = layer_pictures(sketches, results.history.labels, step)
    # TensorBoard keeps ten images a tag, and may drop the first.
    layers |= {f"{t}_start": p for t, p in layers.items() if is_first and t.startswith("kernel/")}
    panels: dict[str, Panel | None] = {f"{name}_{tag}": panel for tag, panel in layers.items()}
    if with_overview and "overview" in quantities:
        # With nothing after the name, this tag's group comes first in TensorBoard.
        panels[f"{name}/verdicts"] = verdicts_card(results)
        panels[f"{name}_overview/figure"] = overview(results)
    if "summary" in quantities:
        panels[f"{name}_summary"] = summary(results)
    return {tag: panel for tag, panel in panels.items() if panel is not None}
