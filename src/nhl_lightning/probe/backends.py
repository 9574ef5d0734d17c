"""The switches under which a forward pass runs ops that can be recorded, in full precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from nhl_lightning.functional.precision import exact_convolutions, full_precision


@contextmanager
def plain_backends() -> Iterator[None]:
    """Most of these flags are global, so set them only inside `full_precision`."""
    with full_precision():
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with (
                exact_convolutions(),
                sdpa_kernel(SDPBackend.MATH),
                torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
                # A dispatch mode would otherwise switch compilation off for this model for good.
                torch.compiler.set_stance("force_eager"),
            ):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
