"""Redraw the pictures of the tutorial and the how-to pages, by running those pages."""

import io
import os
import shutil
import tempfile
from pathlib import Path

import PIL.Image
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.verdicts.situations import SITUATIONS
from benchmarks.verdicts.training import watched
from nhl_lightning.panels.verdicts import verdicts_card
from tests import manual

IMAGES = manual.ROOT / "docs" / "images"
#: By page: the start of its pictures' names, and the files that its program saves.
SAVED = {
    "docs/tutorial.md": ("tutorial", ["before.png", "after.png"]),
    "docs/how-to/export.md": ("export", ["seeds.png", "kernels.png", "cka.png"]),
}


def last_panels(runs: list[Path], tag: str) -> PIL.Image.Image:
    """Each run's last picture under a tag, side by side."""
    events = (EventAccumulator(str(run), {"images": 0}).Reload().Images(tag) for run in runs)
    return side_by_side([PIL.Image.open(io.BytesIO(e[-1].encoded_image_string)) for e in events])


def side_by_side(panels: list[PIL.Image.Image]) -> PIL.Image.Image:
    width, height = panels[0].size
    row = PIL.Image.new("RGB", (width * len(panels), height))
    for index, panel in enumerate(panels):
        row.paste(panel, (index * width, 0))
    return row


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for page, (prefix, files) in SAVED.items():
            # The seed of the tests, which check the numbers that the pages show.
            torch.manual_seed(0)
            manual.run(page)
            for file in files:
                shutil.copy(file, IMAGES / f"{prefix}-{file}")
        runs = sorted(Path("lightning_logs").iterdir())
        last_panels(runs, "nhl_kernel/layer_2").save(IMAGES / "tutorial-kernels.png")
    names = "a product of two inputs", "random classes", "a gentle fine-tune"
    trackers = [watched(SITUATIONS[name], seed=0).tracker for name in names]
    side_by_side([verdicts_card(each.results) for each in trackers]).save(IMAGES / "verdicts.png")


if __name__ == "__main__":
    main()
