import io

import numpy as np
import PIL.Image
import torch
from torch.utils.tensorboard import SummaryWriter

from nhl_lightning import MeanFieldMLP, Tracker
from tests.runs import events


def test_with_many_classes_each_pair_gets_one_cell():
    """Thirty classes in three families, under more noise than single rows could show them in."""
    labels = torch.randperm(240) % 30
    inputs = torch.cat([torch.eye(3)[labels // 10], 0.2 * torch.randn(240, 60)], dim=1)
    with SummaryWriter(".") as writer:
        Tracker(MeanFieldMLP(63, 512, depth=2), inputs, labels, logger=writer)
    png = events(".").Images("nhl_kernel/layer_1")[0].encoded_image_string
    pixels = np.array(PIL.Image.open(io.BytesIO(png)).convert("RGB"))[6:186, 18:198].astype(int)
    cells = pixels[::6, ::6]
    assert (cells.repeat(6, 0).repeat(6, 1) == pixels).all()
    families = np.arange(30) // 10
    assert ((cells[..., 0] > cells[..., 2]) == (families[:, None] == families)).all()
