"""What the monitor costs on images and text: `python -m benchmarks.architectures`.

Memory is how far a fit raises its process's peak resident size, so it counts imports, the probe
and the allocator's slack. Each fit has a new process. It needs Linux.
"""

import argparse
import logging
import re
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.floor import typical
from benchmarks.harness import require_same, seconds
from nhl_lightning import NHLMonitor, Tracker

PARTS = ("images", "tokens", "distilgpt2")


class Classifier(L.LightningModule):
    """With a label for each sample, or for each position."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self.net(batch[0]).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameters())


def images() -> tuple[nn.Module, DataLoader, NHLMonitor]:
    """Two convolutions in front of an MLP, on 128 × 128 pixels in batches of 16."""
    front = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)]
    data = TensorDataset(torch.randn(384, 3, 128, 128), torch.randint(10, (384,)))
    return nn.Sequential(*front, *head), DataLoader(data, 16), NHLMonitor()


def tokens() -> tuple[nn.Module, DataLoader, NHLMonitor]:
    """Two transformer blocks on 128 tokens in batches of 8, with the loader as the probe."""
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
    net = nn.Sequential(nn.Embedding(1000, 128), *blocks, nn.Linear(128, 1000))
    loader = DataLoader(TensorDataset(*torch.randint(1000, (2, 384, 128))), 8)
    return net, loader, NHLMonitor(loader)


def _megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e6


def added_megabytes(part: str, watched: bool) -> float:
    """Of one epoch, measured every eight steps and written to TensorBoard."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    net, loader, monitor = {"images": images, "tokens": tokens}[part]()
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            max_epochs=1,
            accelerator="cpu",
            callbacks=[monitor] * watched,
            logger=TensorBoardLogger(folder),
            log_every_n_steps=8,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        before = _megabytes("VmRSS")
        trainer.fit(Classifier(net), loader)
    if watched and not trainer.callback_metrics["nhl_drift/layer_1"] > 0:
        raise SystemExit("The monitor measured nothing.")
    return _megabytes("VmHWM") - before


def memory(part: str, runs: int) -> None:
    def in_new_process(watched: bool) -> float:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(added_megabytes, part, watched).result()

    pairs = [(in_new_process(True), in_new_process(False)) for _ in range(runs)]
    ours, plain = map(median, zip(*pairs, strict=True))
    ratios = ", ".join(f"{a / b:.2f}" for a, b in pairs)
    print(f"{part}: {ours:.0f} MB with the monitor, {plain:.0f} MB without; ratios {ratios}")


def distilgpt2(runs: int) -> None:
    """All default quantities of all six blocks, on 32 sequences of 64 tokens, 8 at a time."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_kernels=False).eval()
    ids = torch.randint(model.config.vocab_size, (32, 65))
    inputs = {"input_ids": ids[:, :-1], "attention_mask": torch.ones_like(ids[:, 1:])}
    tracker = Tracker(model, inputs, ids[:, 1:], probe_size=256, batch_size=8)
    require_same("The drift of unchanged weights", tracker.measure(0)["nhl_drift/layer_6"], 0)

    @torch.no_grad()
    def forward() -> None:
        for chunk in zip(*(values.split(8) for values in inputs.values()), strict=True):
            model(**dict(zip(inputs, chunk, strict=True)))

    rivals = [typical(tracker), forward]
    pairs = [seconds(rivals, torch.device("cpu"), budget=0) for _ in range(runs)]
    ours, plain = map(median, zip(*pairs, strict=True))
    ratios = ", ".join(f"{a / b:.2f}" for a, b in pairs)
    print(f"distilgpt2: {ours:.2f} s to measure, {plain:.2f} s for a forward pass; ratios {ratios}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"torch {torch.__version__} on one CPU thread.")
    for part in options.only:
        distilgpt2(options.runs) if part == "distilgpt2" else memory(part, options.runs)


if __name__ == "__main__":
    main()
