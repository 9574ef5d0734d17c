"""Which positions become rows, with masks, chunks and targets of every shape."""

import pytest
import torch
from torch import nn

from nhl_lightning import measure, read_ladder
from nhl_lightning.ladder.checks import settle
from nhl_lightning.probe.call import as_call
from nhl_lightning.probe.probe import Batch, Probe, as_probe
from nhl_lightning.quantities.arguments import as_request
from nhl_lightning.quantities.baseline import Baseline
from nhl_lightning.quantities.context import Context
from nhl_lightning.quantities.measure import compute
from nhl_lightning.quantities.targets import Targets
from nhl_lightning.reader import read
from tests import hooks, networks, oracle
from tests.hooks import Layout
from tests.networks import Attention, Block, ImageBlock, Net, Residual, Text

BLOCKS = ("blocks.*",)


def text_layout(mask):
    return Layout(BLOCKS, first=(), masks={"": mask})


def measured(start, model, probe, quantities="default"):
    """As a tracker measures: one probe, read at two times."""
    request = as_request(quantities, panels=False)
    first, now = (read(net, probe, request.extras) for net in (start, model))
    assert not settle([*first.checks, *now.checks]).failed
    targets = Targets([(call.samples, labels) for call, labels in probe.batches])
    return compute(Context(now.ladder, request, targets, Baseline.of(first.ladder, request))).values


def assert_same(found, expected):
    oracle.assert_scalars(found, {tag: float(value) for tag, value in expected.items()}, 2e-5)


@pytest.mark.parametrize("pools", [False, True])
@pytest.mark.parametrize(("samples", "length"), [(9, 7), (7, 7), (4, 4), (8, 4)])
def test_padding_is_left_out(samples, length, pools):
    model, (ids, mask) = Text(pools=pools), networks.text(samples, length)
    labels = torch.arange(samples) % 2 if pools else torch.randint(3, ids.shape)
    baseline, start = read_ladder(model, (ids, mask)), hooks.moved(model)
    found = measure(model, (ids, mask), labels, baseline=baseline)
    expected = hooks.scalars(model, (ids, mask), labels, text_layout(mask), start, averaged=pools)
    oracle.assert_scalars(found, expected)
    assert baseline.masks == ("attention_mask",)


@pytest.mark.parametrize(
    ("call", "option"),
    [
        (lambda net, i, m: (net, {"ids": i, "attention_mask": m.float()}), None),
        (lambda net, i, m: (lambda x, mask: net(x, mask), (i, m.long())), None),
        (lambda net, i, m: (lambda x, key_padding_mask: net(x, ~key_padding_mask), (i, ~m)), None),
        (lambda net, i, m: (lambda x, mask: net(x, mask[:, 0] == 0), (i, m.log()[:, None])), None),
        (lambda net, i, m: (lambda b: net(b["ids"], b["mask"]), ({"mask": m, "ids": i},)), None),
        (lambda net, i, m: (lambda x, valid: net(x, valid), (i, m)), "valid"),
        (lambda net, i, m: (lambda x, mask: net(x, ~mask), (i, ~m)), "~mask"),
        (lambda net, i, m: (lambda x, mask: net(x, ~mask), (i, ~m)), None),
        (lambda net, i, m: (lambda x, valid: net(x, valid), (i, m)), None),
        (lambda net, i, m: (lambda x: net(x.abs(), x > 0), i.where(m, -i)), None),
        (
            lambda net, i, m: (lambda x, n: net(x, torch.arange(7) < n[:, None]), (i, m.sum(1))),
            None,
        ),
        (
            lambda net, i, m: (lambda x, mask: net(x, mask[:, 0]), (i, m[:, None].repeat(1, 7, 1))),
            None,
        ),
        (
            lambda net, i, m: (
                lambda x, mask: net(x.flip(1), mask.flip(1)),
                (i.flip(1), m.flip(1)),
            ),
            None,
        ),
        (
            lambda net, i, m: (
                lambda x, mask: net(x, mask[:, ::2]),
                (i, m.repeat_interleave(2, 1)),
            ),
            None,
        ),
    ],
)
def test_spellings_of_a_mask(call, option):
    net, (ids, mask), labels = Text(pools=True), networks.text(), torch.arange(9) % 2
    found = measure(*call(net, ids, mask), labels, mask=option)
    oracle.assert_scalars(found, hooks.scalars(net, (ids, mask), labels, text_layout(mask)))


def test_doubts_about_a_mask_are_spoken():
    net, (ids, mask) = Text(pools=True), networks.text()
    with pytest.warns(UserWarning, match=r"all padding.*~mask"):
        measure(lambda x, mask: net(x), (ids, ~mask))
    with pytest.warns(UserWarning, match="`mask` does not fit"):
        measure(lambda x, mask: net(x), (ids, mask[:, 1:]))
    with pytest.raises(ValueError, match=r"'valid'.*'ids', 'attention_mask'"):
        measure(net, (ids, mask), mask="valid")
    with pytest.raises(ValueError, match="same `mask`"):
        model, inputs = lambda x, valid: net(x), (ids, mask)
        measure(model, inputs, mask="valid", baseline=read_ladder(model, inputs))


def test_the_mask_of_a_picture_is_no_padding():
    model, x = networks.unet(), torch.randn(6, 2, 4, 6)
    mask = torch.rand(6, 1, 4, 6) > 0.3
    with pytest.warns(UserWarning, match="`mask` does not fit"):
        found = measure(lambda x, mask: model(x * mask), (x, mask))
    oracle.assert_scalars(found, hooks.scalars(model, x * mask, None, Layout(), averaged=False))


@pytest.mark.parametrize("both", [False, True])
def test_each_sequence_has_its_own_mask_although_they_are_equally_long(both):
    def forward(s, source, attention_mask, target, decoder_attention_mask=None):
        memory = s.encoder(s.embed(source), attention_mask)
        x = s.decoder(s.embed(target), decoder_attention_mask)
        return s.head(s.decoder_end(s.decoder_cross(x, memory, attention_mask)))

    cross = Net(lambda s, x, *memory: x + s.attention(x, *memory), attention=Attention(8))
    layers = {"encoder": networks.transformer_block(), "decoder": networks.transformer_block()}
    layers |= {"decoder_cross": cross, "decoder_end": Block(8, 11), "head": nn.Linear(8, 3)}
    model, (ids, mask) = Net(forward, embed=nn.Embedding(20, 8), **layers), networks.text()
    inputs = {"source": ids, "attention_mask": mask, "target": ids.flip(1)}
    masks = {"encoder": mask}
    if both:
        inputs["decoder_attention_mask"] = masks["decoder"] = mask.flip(0)
    layout, labels = Layout(("encoder", "decoder*"), first=(), masks=masks), ids % 3
    layout.unpaired = ("encoder",)
    expected = hooks.scalars(model, inputs, labels, layout, averaged=False)
    oracle.assert_scalars(measure(model, inputs, labels), expected)


def test_two_towers_whose_masks_have_one_name():
    def forward(s, query, passage):
        return s.query(**query) * s.passage(**passage)

    model, (ids, mask) = (
        Net(forward, query=Text(pools=True), passage=Text(pools=True)),
        networks.text(),
    )
    masks = {"query": mask, "passage": mask.flip(0)}
    inputs = {name: {"ids": ids, "attention_mask": own} for name, own in masks.items()}
    layout = Layout(("*.blocks.*",), first=(), readouts=("*.head",), masks=masks)
    labels = torch.arange(9) % 2
    oracle.assert_scalars(
        measure(model, inputs, labels), hooks.scalars(model, inputs, labels, layout)
    )


def test_ignored_labels_are_left_out_of_alignment_alone():
    model, (ids, mask) = Text(), networks.text()
    labels = (ids % 3).where(torch.rand(9, 7) > 0.4, -100)
    expected = hooks.scalars(model, (ids, mask), labels, text_layout(mask), averaged=False)
    oracle.assert_scalars(measure(model, (ids, mask), labels), expected)
    oracle.assert_scalars(measure(model, (ids, mask), labels.flatten()), expected)
    with pytest.warns(UserWarning, match="`alignment` is left out.*ignored"):
        assert not measure(model, (ids, mask), torch.full_like(ids, -100), quantities="alignment")


@pytest.mark.parametrize("shape", [(), (1,), (2,), (4,)], ids=str)
def test_pixel_targets_go_with_the_layers_of_their_own_size(shape):
    # The coarse layer has 2 × 2 pixels, which is as many as the pictures have rows.
    model, x = networks.unet(), torch.randn(6, 2, 4, 4)
    targets = torch.randn(6, *shape, 4, 4) if shape else torch.randint(2, (6, 4, 4))
    by_pixel = targets.flatten(2).mT if shape else targets.flatten(1)
    found = measure(model, x, targets)
    oracle.assert_scalars(found, hooks.scalars(model, x, by_pixel, Layout(), averaged=False))
    assert "nhl_alignment/joined.0" in found
    assert "nhl_alignment/coarse.0" not in found


def test_patches_are_not_matched_with_the_rows_of_a_picture():
    # 12 patches, and 2 channels of 6 rows.
    model, inputs, noise = (
        networks.dit(),
        (torch.randn(7, 2, 6, 8), torch.rand(7)),
        torch.randn(7, 2, 6, 8),
    )
    layout = Layout(BLOCKS, first=("time.0", "patches"))
    oracle.assert_scalars(
        measure(model, inputs, noise), hooks.scalars(model, inputs, noise, layout)
    )


def _text(pools):
    ids, mask = networks.text(14, 9)
    return Text(pools=pools), (ids, mask), ids[:, 0] % 3 if pools else ids % 3


def _flat():
    layers = [nn.Flatten(), nn.Linear(6, 9), networks.batch_norm(9), nn.ReLU(), nn.Linear(9, 7)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(7, 3))


CHUNKED = {
    "flat": lambda: (_flat(), torch.randn(14, 2, 3), torch.arange(14) % 3),
    "residual": lambda: (Residual(), torch.randn(14, 5), torch.randn(14, 2)),
    "pixels": lambda: (
        networks.resnet([ImageBlock(4, 4, 2)]),
        torch.randn(14, 2, 6, 7),
        torch.arange(14) % 3,
    ),
    "a label a sample": lambda: _text(True),
    "a label a position": lambda: _text(False),
}


@pytest.mark.parametrize(("batch_size", "rows"), [(1, 20), (4, 20), (13, 40), (4, 8192)])
@pytest.mark.parametrize("kind", CHUNKED)
def test_chunks_give_what_one_call_gives(kind, batch_size, rows):
    model, inputs, targets = CHUNKED[kind]()
    start, sizes = hooks.moved(model), []
    quantities = ["default", "update", "tangent"]
    expected = measured(start, model, as_probe(inputs, targets, rows=rows), quantities)
    model.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    probe = as_probe(inputs, targets, rows=rows, batch_size=batch_size)
    assert_same(measured(start, model, probe, quantities), expected)
    assert max(sizes) == batch_size


@pytest.mark.parametrize("rows", [20, 8192])
@pytest.mark.parametrize("pools", [False, True])
def test_batches_padded_to_their_own_lengths_give_what_one_call_gives(pools, rows):
    model, (ids, mask), targets = _text(pools)
    order = mask.sum(1).argsort()
    ids, mask, targets, start = ids[order], mask[order], targets[order], hooks.moved(model)
    probe = Probe((), rows=rows, batch_size=3)
    for chosen in torch.arange(14).split(4):
        kept = chosen, slice(int(mask[chosen].sum(1).max()))
        own = targets[chosen if pools else kept]
        probe = probe.extended(Batch(as_call((ids[kept], mask[kept]), "probe"), own))
    assert len(probe.batches) > 2
    expected = measured(
        start, model, as_probe((ids, mask), targets, rows=rows), ["default", "update"]
    )
    assert_same(measured(start, model, probe, ["default", "update"]), expected)


def test_few_rows_are_unpadded_and_spread_over_all_samples():
    model, (ids, mask) = Text(), networks.text(40, 30)
    rung = read(model, as_probe((ids, mask), rows=100, batch_size=8)).ladder.rungs[0]
    sample, position = rung.positions.index // 30, rung.positions.index % 30
    before = hooks.feature_sets(hooks.calls(model, (ids, mask)), text_layout(mask))["layer_1"][0]
    oracle.assert_close(rung.preactivations, before[sample, position])
    assert len(sample) == 100
    assert mask[sample, position].all()
    assert set(sample.bincount().tolist()) == {2, 3}
    assert len(position.unique()) > 20


def test_an_earlier_checkpoints_rows_are_the_first_positions():
    model, (ids, mask) = Text(pools=True), networks.text()
    probe = as_probe((ids, mask), rows=20, batch_size=2, first_rows=True)
    rung = read(model, probe).ladder.rungs[0]
    before = hooks.feature_sets(hooks.calls(model, (ids, mask)), text_layout(mask))["layer_1"][0]
    oracle.assert_close(rung.preactivations, before.reshape(63, -1)[:20])
    assert rung.means is None


def test_batches_without_labels_are_left_out_of_alignment():
    model, x, y = _flat(), torch.randn(14, 6), torch.arange(14) % 3
    probe = Probe((Batch(as_call(x[:5], "probe")), Batch(as_call(x[5:], "probe"), y[5:])))
    found = measured(model, model, probe, "alignment")
    expected = measure(model, x[5:], y[5:], quantities="alignment")
    assert_same({f"nhl_{tag}": value for tag, value in found.items()}, expected)
