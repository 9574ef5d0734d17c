"""What other devices do differently, brought about on the CPU. The numbers must stay the same."""

import ctypes
import re
import warnings
from contextlib import contextmanager
from importlib.resources import files

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from nhl_lightning import measure
from tests import networks, oracle
from tests.networks import Block, Net, Residual

aten = torch.ops.aten
Y = torch.arange(12) % 3


def assert_same(found, expected, tolerance=1e-5):
    oracle.assert_scalars(found, {tag: float(v) for tag, v in expected.items()}, tolerance)


@contextmanager
def kernels(key="CPU", **by_name):
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name, kernel in by_name.items():
                library.impl(name, kernel, key)
        yield


#: For each composite op with a kernel of its own on some device, a front that calls it.
FRONTS = {
    "linear": lambda: nn.Linear(5, 5),
    "max_pool2d": lambda: nn.MaxPool2d((3, 1), 1, (1, 0)),
    "_fused_rms_norm": lambda: nn.RMSNorm(5),
    "native_channel_shuffle": lambda: Net(lambda _, x: torch.native_channel_shuffle(x, 2)),
}


def test_torch_has_no_further_composite_with_a_kernel_of_its_own():
    listed = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    found = set()
    for name, entry in re.findall(r"(?ms)^- func: (\w+)(.*?)(?=^- func|\Z)", listed):
        rows = re.findall(r"(?m)^    ([\w, ]+): \w", entry)
        keys = {key for row in rows for key in row.split(", ")}
        if "CompositeImplicitAutograd" in keys and keys & {"CPU", "CUDA", "MPS", "XPU"}:
            found.add(name)
    assert "linear" in found or "native_channel_shuffle" in found
    # No layer is a gradient or a factorisation.
    assert {name for name in found if not re.search("_backward$|^linalg_", name)} <= FRONTS.keys()


@pytest.mark.parametrize("name", [name for name in FRONTS if hasattr(aten, name)])
def test_a_composite_is_written_out_although_the_device_has_a_kernel(name):
    front, head = FRONTS[name](), [nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 3)]
    for gain in front.parameters():
        gain.data.uniform_(1, 3)
    net, x = nn.Sequential(front, *head), torch.randn(12, 4, 5).transpose(0, 1).contiguous()
    expected = measure(net, x.transpose(0, 1), Y)
    with kernels(**{name: getattr(aten, name).default.decompose}):
        assert_same(measure(net, x.transpose(0, 1), Y), expected)


def test_a_forward_pass_in_inference_mode():
    net, x = networks.transformer_block(), torch.randn(12, 4, 8)
    assert_same(
        measure(torch.inference_mode()(lambda x: net(x)), x, Y, layers=[1]),
        measure(net, x, Y, layers=[1]),
    )


def test_a_recurrent_layer_is_one_call_whatever_ops_it_runs():
    def fused(x, start, weights, *_):
        # It shares no op with the CPU's.
        states = torch.from_numpy(plain.numpy()[rows_of(x)])
        return states, states[None, :, -1]

    def rows_of(x):
        return [int((inputs == row).flatten(1).all(1).nonzero()) for row in x]

    layers = {"rnn": nn.GRU(5, 7, batch_first=True), "head": nn.Linear(7, 3)}
    net, inputs = Net(lambda s, x: s.head(s.rnn(x)[0][:, -1]), **layers), torch.randn(12, 4, 5)
    expected, plain = measure(net, inputs, Y), net.rnn(inputs)[0].detach()
    with kernels("CompositeImplicitAutograd", **{"gru.input": fused}):
        assert_same(measure(net, inputs, Y), expected)


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


@torch.library.custom_op("nhl_tests::half_only", mutates_args=())
def half_only(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    if q.element_size() != 2:
        raise RuntimeError("This kernel supports only fp16 and bf16")
    return attention(q, k, v)


@torch.library.custom_op("nhl_tests::relu", mutates_args=["out"])
def into(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(attention(q, k, v))


def _into(q, k, v):
    into(q, k, v, out := torch.empty_like(q))
    return out


def _cond(q, k, v):
    return torch.ops.higher_order.cond(q.isfinite().all(), attention, attention, (q, k, v))


ATTENTIONS = {
    "half precision only": (half_only, torch.bfloat16, 2e-2),
    "half precision under autocast": (half_only, torch.float32, 2e-2),
    "a custom op that writes": (_into, torch.float32, 1e-5),
    "flex_attention": (flex_attention, torch.float32, 1e-5),
    "cond": (_cond, torch.float32, 1e-5),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_an_op_that_is_not_known_costs_only_what_passes_through_it(kind):
    attend, dtype, tolerance = ATTENTIONS[kind]
    if kind in ("cond", "flex_attention") and torch.__version__ < "2.8":
        pytest.skip("dispatch modes see no higher-order op")

    def forward(s, x):
        q, k, v = s.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return x + s.out(s.attend(q, k, v).transpose(1, 2).flatten(2))

    block = Net(forward, qkv=nn.Linear(8, 24), out=nn.Linear(8, 8), attend=attention)
    net = Residual([Block(8, 11), block, Block(8, 11)]).to(dtype)
    x, labels = torch.randn(12, 4, 5), torch.randint(3, (12, 4))
    expected, block.attend = measure(net, x, labels), attend
    assert_same(measure(net, x, labels), expected, tolerance)


def memory_of(tensor):
    """As a kernel gets it, with no op."""
    buffer = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return np.frombuffer(buffer, np.float16 if tensor.element_size() == 2 else np.float32)


@pytest.mark.parametrize("factor", [1.1, 10])
def test_half_precision_keeps_what_a_kernel_wrote_in_place(factor):
    def by_pointer(module, inputs, output):
        memory_of(output)[:] *= factor

    net, x = Residual().half(), torch.randn(12, 5)
    with net.blocks[0].down.register_forward_hook(lambda _, __, h: h * factor):
        expected = measure(net, x, Y, layers=[2])
    net.blocks[0].down.register_forward_hook(by_pointer)
    with pytest.warns(UserWarning, match="`blocks.0.down` is left out"):
        assert_same(measure(net, x, Y, layers=[2]), expected, 2e-3)


def test_a_kernel_that_fills_fresh_memory_gets_a_notice():
    def forward(_, x):
        result = torch.empty_like(x)
        memory_of(result)[:] = memory_of(x).clip(0)
        return result

    net = Residual()
    net.blocks[0].act = Net(forward)
    with pytest.warns(UserWarning, match="`addmm` reads values that a kernel outside torch"):
        measure(net, torch.randn(12, 5), Y)
