"""Write scalars to any logger, and pictures and text to those that take them."""

import html
import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from tensorboard.compat.proto.summary_pb2 import Summary


class Histogram(NamedTuple):
    edges: NDArray[np.float64]
    counts: NDArray[np.float64]
    total: float
    total_of_squares: float


#: A string is Markdown.
Panel = Image | Histogram | str


def takes_panels(logger: object) -> bool:
    return _is_a(logger, "TensorBoardLogger") or _is_a(logger, "WandbLogger")


def write_panels(logger: Any, panels: Mapping[str, Panel], step: int) -> None:
    if _is_a(logger, "TensorBoardLogger"):
        for tag, panel in panels.items():
            _to_tensorboard(logger.experiment, tag, panel, step)
    elif _is_a(logger, "WandbLogger") and panels:
        logger.log_metrics({tag: _for_wandb(panel) for tag, panel in panels.items()}, step)


def _is_a(logger: object, name: str) -> bool:
    # By name, since `lightning.pytorch` and `pytorch_lightning` each have their own classes.
    return any(kind.__name__ == name for kind in type(logger).__mro__)


def _to_tensorboard(writer: Any, tag: str, panel: Panel, step: int) -> None:
    if isinstance(panel, str):
        writer.add_text(tag, panel, step)
    elif isinstance(panel, Histogram):
        edges, counts, total, total_of_squares = panel
        moments = edges[0], edges[-1], counts.sum(), total, total_of_squares
        writer.add_histogram_raw(tag, *moments, edges[1:].tolist(), counts.tolist(), step)
    else:
        # `add_image` takes several times as long, since it goes through floats and RGB.
        png = io.BytesIO()
        panel.save(png, "PNG", compress_level=1)
        image = Summary.Image(
            height=panel.height,
            width=panel.width,
            colorspace=3,
            encoded_image_string=png.getvalue(),
        )
        summary = Summary(value=[Summary.Value(tag=tag, image=image)])
        writer._get_file_writer().add_summary(summary, step)


def _for_wandb(panel: Panel) -> object:
    import wandb

    if isinstance(panel, str):
        return wandb.Html(f"<pre>{html.escape(panel)}</pre>", data_is_not_path=True)
    if isinstance(panel, Histogram):
        return wandb.Histogram(np_histogram=(panel.counts, panel.edges))
    return wandb.Image(panel)
