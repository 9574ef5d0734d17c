"""Check a probe, and bring it to the model's device and type."""

from torch import Tensor, nn

from nhl_lightning.functional.inputs import Array, as_tensor

#: Kernels take memory that grows with the square of the rows.
MAX_ROWS = 8192


def require_size(rows: int, name: str) -> None:
    if not 0 < rows <= MAX_ROWS:
        fix = "Pass at least one." if rows < 1 else f"Pass a sample of at most {MAX_ROWS}."
        raise ValueError(f"`{name}` has {rows} rows{', so it is empty' * (rows < 1)}. {fix}")


def as_probe(inputs: Array, name: str) -> Tensor:
    """A tensor with an allowed number of rows, refused before any copy is made."""
    if shape := getattr(inputs, "shape", None):
        require_size(shape[0], name)
    probe = as_tensor(inputs, name).detach()
    if probe.ndim == 0:
        raise ValueError(f"`{name}` is a single number. Pass one row for each input.")
    require_size(len(probe) if probe.numel() else 0, name)
    return probe


def not_finite(values: Tensor) -> bool:
    return not values.isfinite().all()


def not_finite_error(name: str) -> ValueError:
    return ValueError(
        f"`{name}` holds values that are not finite (NaN or inf). Drop or fill those rows."
    )


def for_model(probe: Tensor, modules: list[nn.Module]) -> Tensor:
    """Move a probe to the model's device and, unless it holds indices or pixels, to its type."""
    own = (t for m in modules for t in (*m._parameters.values(), *m._buffers.values()))
    tensors = [tensor for tensor in own if tensor is not None and tensor.is_floating_point()]
    reference = max(tensors, key=lambda t: (isinstance(t, nn.Parameter), t.numel()), default=None)
    if reference is None:
        return probe
    return probe.to(reference.device, reference.dtype if probe.is_floating_point() else None)
