"""Sharding and master weights, in one process."""

import socket

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from nhl_lightning import NHLMonitor, Tracker, mean_field_param_groups, measure
from tests.steps import Checked, Scripted, X, Y, batches, mlp, rms, run


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.slow
def test_fsdp2_is_read_from_its_full_precision_shards_after_validation(mesh):
    model = Checked(optimizer=lambda m: torch.optim.SGD(m.parameters(), 1e-4))
    start = model.net[0](X)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.float32)
    fully_shard(model.net, mesh=mesh, mp_policy=policy)
    done = run(model, batches(), NHLMonitor((X, Y), every_n_steps=5, strict=True))
    model.net.reshard()
    weight, bias = (parameter.full_tensor() for parameter in model.net[0].parameters())
    assert done.numbers["nhl_drift/layer_1"] == pytest.approx(
        rms(X @ weight.T + bias - start), 0.01
    )


class MasterCopies(torch.optim.SGD):
    """Its groups hold none of the model's own weights."""

    def __init__(self, model):
        self.weights = list(model.parameters())
        self.copies = [weight.detach().clone().requires_grad_() for weight in self.weights]
        super().__init__(self.copies, 0.1)

    def step(self, closure):
        closure()
        for weight, copy in zip(self.weights, self.copies, strict=True):
            copy.grad, weight.grad = weight.grad, None
        super().step()
        for weight, copy in zip(self.weights, self.copies, strict=True):
            weight.data.copy_(copy)


def test_an_optimizer_that_holds_master_copies():
    plain = run(
        Scripted(optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.1)), batches(), NHLMonitor()
    )
    found = run(Scripted(optimizer=MasterCopies), batches(), NHLMonitor())
    assert (found.numbers, found.notices) == (plain.numbers, {})
    net = mlp(8, 12, 3)
    assert "nhl_group_norm/layer_1" in Tracker(net, X, Y, optimizer=MasterCopies(net)).history


def test_zero_3_is_refused_by_name():
    model = Scripted()
    model.net[0].weight.ds_id = 0
    done = run(model, batches(), NHLMonitor())
    assert (done.trainer.global_step, done.numbers) == (8, {})
    assert "ZeRO-3" in done.notices["off"]


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_the_tangent_kernel_counts_biases_at_the_optimizers_rate(beta):
    def groups(model):
        return torch.optim.SGD(mean_field_param_groups(model.net, X[:4], 0.1, bias_lr=beta))

    model = Scripted(
        lambda m, batch: m.net(batch[0]).square().mean(), groups, net=lambda: mlp(8, 12, 1)
    )
    done = run(model, batches(), NHLMonitor(quantities=["tangent"]))
    expected = float(
        measure(model.net, X, quantities=["tangent"], bias_lr=beta)["nhl_tangent/scale"]
    )
    assert done.has("tangent/scale", expected)
    done.trainer.save_checkpoint("last.ckpt")
    later = Tracker.from_checkpoint("last.ckpt", model).measure(9)
    assert later["nhl_tangent/scale"] == pytest.approx(expected, 1e-4)
