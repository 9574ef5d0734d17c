"""Write scalars to any logger, and pictures and text to those that take them."""

import html
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from PIL.Image import Image

from nhl_lightning._compat.tensorboard import add_png, add_scalars, unaltered_writer
from nhl_lightning.results.markdown import for_tensorboard, literal
from nhl_lightning.results.notices import Notices
from nhl_lightning.results.sketches import Histogram

#: A string is Markdown.
Panel = Image | Histogram | str


class Writer:
    """Takes Lightning's and Fabric's loggers, and `SummaryWriter`s. One that fails is reported."""

    def __init__(self, loggers: Sequence[Any], strict: bool = False) -> None:
        for logger in loggers:
            if not (hasattr(logger, "log_metrics") or _is_a(logger, "SummaryWriter")):
                raise TypeError(
                    f"`logger` is a {type(logger).__name__}. "
                    "Pass a Lightning logger, or a `torch.utils.tensorboard.SummaryWriter`."
                )
        self._loggers, self._strict = list(loggers), strict

    @property
    def takes_panels(self) -> bool:
        kinds = ("SummaryWriter", "TensorBoardLogger", "WandbLogger", "MLFlowLogger")
        return any(_is_a(logger, kind) for logger in self._loggers for kind in kinds)

    def scalars(self, name: str, numbers: Mapping[str, float], step: int, notices: Notices) -> None:
        """`numbers` are by "quantity/part"."""
        tagged = {f"{name}_{tag}": value for tag, value in numbers.items()}
        self._to_each(lambda logger: _write_scalars(logger, tagged, step), notices)

    def panels(self, panels: Mapping[str, Panel], step: int, notices: Notices) -> None:
        self._to_each(lambda logger: _write_panels(logger, panels, step), notices)

    def flush(self, notices: Notices) -> None:
        self._to_each(_flush, notices)

    def _to_each(self, write: Callable[[Any], None], notices: Notices) -> None:
        for logger in self._loggers:
            try:
                write(logger)
            except Exception as error:
                if self._strict:
                    raise
                name = type(logger).__name__
                text = f"The logger {literal(name)} failed ({literal(repr(error))})."
                notices.give(f"logger {name}", f"{text} Training goes on; check it.")


def _is_a(logger: object, name: str) -> bool:
    # By name, since each of Lightning's packages has its own classes.
    return any(kind.__name__ == name for kind in type(logger).__mro__)


def _summary_writer(logger: Any) -> Any:
    if _is_a(logger, "TensorBoardLogger"):
        # Fabric's and Lightning's loggers have a stand-in that does nothing on the other ranks.
        logger = logger.experiment
    return logger if _is_a(logger, "SummaryWriter") else None


def _write_scalars(logger: Any, numbers: Mapping[str, float], step: int) -> None:
    if (writer := unaltered_writer(logger)) is not None:
        add_scalars(writer, numbers, step)
    elif _is_a(logger, "SummaryWriter"):
        for tag, value in numbers.items():
            logger.add_scalar(tag, value, step)
    else:
        logger.log_metrics(dict(numbers), step=step)


def _write_panels(logger: Any, panels: Mapping[str, Panel], step: int) -> None:
    if (writer := _summary_writer(logger)) is not None:
        for tag, panel in panels.items():
            _to_tensorboard(writer, tag, panel, step)
    elif _is_a(logger, "MLFlowLogger"):
        for tag, panel in panels.items():
            _to_mlflow(logger, tag, panel, step)
    elif _is_a(logger, "WandbLogger") and panels:
        logger.log_metrics({tag: _for_wandb(panel) for tag, panel in panels.items()}, step)


def _flush(logger: Any) -> None:
    if (writer := _summary_writer(logger)) is not None:
        writer.flush()
    elif hasattr(logger, "save"):
        logger.save()


def _to_tensorboard(writer: Any, tag: str, panel: Panel, step: int) -> None:
    if isinstance(panel, str):
        writer.add_text(tag, for_tensorboard(panel), step)
    elif isinstance(panel, Histogram):
        edges, counts, total, total_of_squares = panel
        moments = edges[0], edges[-1], counts.sum(), total, total_of_squares
        writer.add_histogram_raw(tag, *moments, edges[1:].tolist(), counts.tolist(), step)
    else:
        png = io.BytesIO()
        panel.save(png, "PNG", compress_level=3)
        add_png(writer, tag, png.getvalue(), panel.size, step)


def _to_mlflow(logger: Any, tag: str, panel: Panel, step: int) -> None:
    """As artifacts. MLflow has no histograms."""
    if isinstance(panel, str):
        logger.experiment.log_text(logger.run_id, panel, f"{tag}.md")
    elif isinstance(panel, Image):
        logger.experiment.log_image(logger.run_id, panel, f"{tag}/step_{step:08}.png")


def _for_wandb(panel: Panel) -> object:
    import wandb

    if isinstance(panel, str):
        return wandb.Html(f"<pre>{html.escape(panel)}</pre>", data_is_not_path=True)
    if isinstance(panel, Histogram):
        return wandb.Histogram(np_histogram=(panel.counts, panel.edges))
    return wandb.Image(panel)
