import pytest
import torch

from nhl_lightning.functional.precision import exact_convolutions, full_precision

BACKENDS = torch.backends
FLAGS = (BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul, BACKENDS.cudnn.conv, BACKENDS.mkldnn.conv)


def switches():
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:
        older = "refused"
    return older, [flags.fp32_precision for flags in FLAGS]


@pytest.mark.parametrize(
    "switch_on",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
        lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    ],
)
def test_tf32_is_off_inside_and_as_it_was_afterwards(switch_on, restored_precision):
    switch_on()
    before = switches()
    with full_precision(), exact_convolutions():
        assert set(switches()[1]) <= {"ieee", "none"}
    assert switches() == before
