"""One rank's part in the two-process tests: `python -m tests.callbacks.ranks fits|spawn`."""

import os
import sys
from contextlib import contextmanager
from unittest.mock import patch

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader, TensorDataset

from nhl_lightning import NHLMonitor, metrics, read_ladder
from nhl_lightning.callbacks import stage
from tests.runs import MLP, Model, Validated, data, loader, notices, trainer

PROBE, HELD_OUT = data(30, seed=5), data(80, seed=6)


class Sharded(Model):
    def configure_model(self):
        mesh = self.device_mesh["data_parallel"]
        for module in (self.net.fc1, self.net.fc2, self.net):
            fully_shard(module, mesh=mesh)


class CpuFsdp(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(
            model,
            device_id=torch.device("cpu"),
            auto_wrap_policy=lambda module, **_: isinstance(module, nn.Linear | MLP),
            use_orig_params=True,
        )


class FailsOnOneRank(MLP):
    rank, calls = None, iter(range(1000))

    def forward(self, x):
        if not self.training and torch.distributed.get_rank() == self.rank and next(self.calls) > 1:
            raise RuntimeError("only here")
        return super().forward(x)


class ShardedAndValidated(Sharded, Validated):
    pass


@contextmanager
def failing_once(name, rank):
    """In one gathering, on one rank: before its collectives, or between two of them."""
    holder = torch if name == "empty" else torch.Tensor
    original, gather, counts = getattr(holder, name), stage.gathered, []

    def counted(*arguments):
        counts.append(None)
        with patch.object(holder, name, broken):
            return gather(*arguments)

    def broken(*args, **kwargs):
        is_ours = name != "empty" or kwargs.get("dtype") == torch.uint8
        if is_ours and len(counts) == 5 and torch.distributed.get_rank() == rank:
            raise torch.OutOfMemoryError("out of memory")
        return original(*args, **kwargs)

    with patch.object(stage, "gathered", counted):
        yield


def halves(rank):
    """Two ranks' batches of 4 are one process's batches of 8."""
    x, y = data()
    return DataLoader(TensorDataset(x[rank::2], y[rank::2]), batch_size=4)


def fsdp2():
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)


STRATEGIES = {
    "ddp": (Model, lambda: "ddp"),
    "fsdp2": (Sharded, fsdp2),
    "fsdp": (Model, CpuFsdp),
}


def one_fit(model, strategy, monitor, *callbacks):
    run = trainer(monitor, *callbacks, devices=2, strategy=strategy, use_distributed_sampler=False)
    with notices() as given:
        run.fit(model, halves(int(os.environ["LOCAL_RANK"])))
    return {
        "points": dict(run.logger.points),
        "metrics": {tag: float(value) for tag, value in run.callback_metrics.items()},
        "warnings": [text for text in given if "NHLMonitor" in text],
        "steps": run.global_step,
        "summary": monitor.summary,
    }


def fits():
    for name, (kind, strategy) in STRATEGIES.items():
        for case, monitor in {
            "explicit": NHLMonitor(PROBE, module="net", strict=True),
            "captured": NHLMonitor(strict=True),
            "unwatched": NHLMonitor(quantities=["kernel_scale"], every_n_steps=99, strict=True),
        }.items():
            torch.manual_seed(0)
            stopper = EarlyStopping("nhl_kernel_scale/layer_1", mode="max", patience=9)
            yield f"{name} {case}", one_fit(kind(), strategy(), monitor, stopper)
        for rank in (0, 1):
            net = FailsOnOneRank()
            net.rank, net.calls = rank, iter(range(1000))
            yield f"{name} fails on {rank}", one_fit(kind(net), strategy(), NHLMonitor(PROBE))
    net = FailsOnOneRank()
    net.rank, net.calls = 1, iter(range(2, 1000))
    yield "named fails on 1", one_fit(Model(net), "ddp", NHLMonitor(module="net"))
    for name, rank in (("empty", 0), ("empty", 1), ("clone", 0)):
        with failing_once(name, rank):
            yield f"no room for {name} on {rank}", one_fit(Sharded(), fsdp2(), NHLMonitor(PROBE))
    parallel = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    yield "tensor parallel", one_fit(Sharded(), parallel, NHLMonitor())


def resumed_with_validation(rank):
    """Unbroken, and from its first checkpoint. FSDP2's checkpoints are folders."""
    kinds = {"ddp": (Validated, lambda: "ddp"), "fsdp2": (ShardedAndValidated, fsdp2)}
    for name, (kind, strategy) in kinds.items():
        histories = []
        for path in (None, f"{name}/epoch=0.ckpt"):
            torch.manual_seed(0)
            monitor, saver = NHLMonitor(PROBE), ModelCheckpoint(name, "{epoch}", save_top_k=-1)
            options = {"devices": 2, "strategy": strategy(), "use_distributed_sampler": False}
            validation = DataLoader(TensorDataset(*HELD_OUT), batch_size=40)
            with notices() as given:
                trainer(monitor, saver, **options).fit(
                    kind(), halves(rank), validation, ckpt_path=path
                )
            history = monitor.history
            histories.append({tag: history.measured(tag) for tag in history})
            histories[-1]["warnings"] = [text for text in given if "NHLMonitor" in text]
        yield f"{name} resumed", histories


def pooled_metrics(rank):
    """With an uneven split, and then with an empty rank."""
    x, y = data()
    torch.manual_seed(0)
    ladder = read_ladder(MLP(), x)
    for case, rows in (("uneven", [slice(0, 7), slice(7, 48)]), ("empty", [slice(0, 48), None])):
        mine, values = rows[rank], {}
        for metric, arguments in (
            (metrics.CKA(), (x, x.sin())),
            (metrics.TargetAlignment(), (x, y)),
            (metrics.LayerKernel(), (x,)),
            (metrics.PreactivationDrift(), (x, x.sin())),
            (metrics.NHLComplexity(), None),
        ):
            if mine is not None:
                metric.update(*([ladder] if arguments is None else [a[mine] for a in arguments]))
            values[type(metric).__name__] = metric.compute()
        yield f"metrics {case}", values


if __name__ == "__main__" and sys.argv[1] == "spawn":
    L.seed_everything(0)
    logger = CSVLogger(".", version=0)
    watcher = NHLMonitor(PROBE)
    spawning = trainer(watcher, devices=2, strategy="ddp_spawn", logger=logger)
    # The results must be those of the later fit, although nobody looked at the first one's.
    trainer(watcher, devices=2, strategy="ddp_spawn", max_epochs=1).fit(Model(), loader())
    L.seed_everything(0)
    spawning.fit(Model(), loader(batch_size=24))
    history = watcher.history
    torch.save((history.steps, {tag: history[tag] for tag in history}, watcher.summary), "main.pt")
elif __name__ == "__main__":
    own_rank = int(os.environ["LOCAL_RANK"])
    results = (
        dict(fits()) | dict(resumed_with_validation(own_rank)) | dict(pooled_metrics(own_rank))
    )
    torch.save(results, f"rank_{own_rank}.pt")
