"""Each private name that the package uses, shown to do what it is used for."""

import re
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nhl_lightning
from nhl_lightning import NHLMonitor
from nhl_lightning._compat import autograd, modules, names
from nhl_lightning._compat import trainer as ask
from tests.runs import Model, fit, trainer
from tests.steps import Scripted, batches, run


def test_the_trainers_counters():
    class Asking(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            questions = ask.steps_taken, ask.is_accumulating, ask.is_epoch_over
            answers.append(tuple(question(trainer) for question in questions))
            assert ask.has_trained(trainer)
            assert not ask.runs_on_averaged_weights(trainer)

    answers = []
    assert not ask.has_trained(trainer())
    fit(Model(), Asking(), accumulate_grad_batches=2, limit_train_batches=3, max_epochs=1)
    assert answers == [(0, True, False), (0, False, False), (1, False, True)]


def test_when_a_checkpoint_saves():
    done = fit(Model(), max_steps=4)
    options = ({}, {"every_n_train_steps": 3}, {"every_n_train_steps": 2})
    assert [ask.saves_after_this_batch(done, ModelCheckpoint(**o)) for o in options] == [0, 0, 1]


def test_which_strategies_start_a_child_process():
    strategies = ("auto", "ddp", "ddp_spawn")
    trainers = [trainer(strategy=strategy) for strategy in strategies]
    assert list(map(ask.runs_in_a_child_process, trainers)) == [False, False, True]


@pytest.mark.parametrize(
    "loss",
    [
        F.mse_loss,
        F.huber_loss,
        F.smooth_l1_loss,
        F.soft_margin_loss,
        F.binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
    ],
)
def test_losses_on_numbers_keep_their_targets(loss):
    outputs, targets = torch.rand(4, 3, requires_grad=True), torch.rand(4, 3)
    saved = autograd.saved_loss(loss(outputs, targets).grad_fn)
    assert (saved.targets.tolist(), saved.predictions.tolist()) == (
        targets.tolist(),
        outputs.tolist(),
    )
    assert not saved.takes_classes


@pytest.mark.parametrize("shape", [(4,), (4, 2, 5)])
@pytest.mark.parametrize("ignored", [-100, 2])
def test_cross_entropy_keeps_its_labels(shape, ignored):
    outputs, labels = torch.rand(4, 3, *shape[1:], requires_grad=True), torch.randint(3, shape)
    saved = autograd.saved_loss(F.cross_entropy(outputs, labels, ignore_index=ignored).grad_fn)
    assert (saved.targets.tolist(), *saved[2:]) == (labels.tolist(), True, ignored)


def test_a_checkpointed_loss_is_not_computed_again():
    def loss(outputs):
        calls.append(1)
        return F.mse_loss(outputs, torch.ones(2))

    calls = []
    node = checkpoint(loss, torch.zeros(2, requires_grad=True), use_reentrant=False).grad_fn
    assert (autograd.saved_loss(node), calls) == (None, [1])


def test_nodes_have_numbers_shapes_and_kinds():
    values, first = torch.ones(4, 3, requires_grad=True), autograd.next_sequence_number()
    cut, scaled = values[1:].grad_fn, (2 * values).grad_fn
    assert list(map(autograd.sequence_number, (cut, scaled))) == [first, first + 1]
    assert autograd.result_shape(cut, 0) == (3, 3)
    assert [(autograd.only_rearranges(n), autograd.keeps_places(n)) for n in (cut, scaled)] == [
        (1, 0),
        (0, 1),
    ]
    assert autograd.version_of(torch.ones(2).add_(1)) == 1


def test_tensors_come_out_of_transforms():
    def function(row):
        with autograd.outside_transforms():
            seen.append(autograd.unwrapped(row).detach().clone())
        return row.sum()

    seen, rows = [], torch.rand(4, 3)
    torch.func.vmap(torch.func.grad(function), 1)(rows.T)
    assert seen[0].tolist() == rows.tolist()


def test_the_insides_of_modules():
    norm = nn.BatchNorm1d(2)
    assert list(modules.own_parameters(norm)) == ["weight", "bias"]
    assert "running_mean" in modules.own_buffers(norm)
    assert {"_forward_hooks", "_modules"} <= modules.BUILT_IN
    compiled = torch.compile(norm, backend="eager")
    assert modules.inner_module(compiled) is norm
    assert [modules.plain_name(name) for name, _ in compiled.named_parameters()] == [
        "weight",
        "bias",
    ]
    norm.compile(backend="eager")
    assert callable(vars(norm)[modules.COMPILED_CALL])


@pytest.mark.parametrize(
    "lost",
    [
        "_batches_that_stepped",
        "_should_accumulate",
        "total_batch_idx",
        "_num_ready_batches_reached",
        "_saved_target",
        "_get_sequence_nr",
    ],
)
def test_a_missing_name_gives_one_notice_with_the_versions(lost, monkeypatch):
    def lacking(path, getter=names._getter):
        return getter(f"{path}_gone" if path.endswith(f"{lost}") else path)

    monkeypatch.setattr(names, "_getter", lacking)
    done = run(Scripted(), batches(), NHLMonitor())
    assert (done.trainer.global_step, list(done.notices), done.numbers) == (8, ["version"], {})
    assert f"torch {torch.__version__}, lightning {L.__version__}" in done.notices["version"]


def test_no_other_part_uses_a_private_name_of_another_package():
    source = Path(nhl_lightning.__file__).parent
    own = re.compile(
        r"(super\(\)|aten)\._|\b(self|cls|other|top|history|snapshot|present|tracker|_compat)\._|\._(asdict|replace|make|fields)\b|\._compat|\.__"
    )
    for file in set(source.rglob("*.py")) - set(source.glob("_compat/*.py")):
        lines = [
            line
            for line in file.read_text().splitlines()
            if re.search(r"[\w)\]]\._\w", own.sub("", line))
        ]
        assert lines == [], file.name
