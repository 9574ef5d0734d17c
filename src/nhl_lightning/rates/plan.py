"""What each parameter of a model must do differently from its counterpart in a tuned one.

No forward pass is changed. Where the theory puts a multiplier on a value, it is *folded* into the
parameters that scale that value: their role's scale is divided by it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from nhl_lightning.ladder import LadderError
from nhl_lightning.rates.counterparts import Counterpart, counterparts
from nhl_lightning.rates.layout import Layout
from nhl_lightning.rates.optimizers import adjustment
from nhl_lightning.rates.rules import Role
from nhl_lightning.rates.uses import Term

Roles = dict[Tensor, Role]


@dataclass(frozen=True)
class Change:
    """One parameter beside its counterpart. Each factor is on the counterpart's value."""

    tensor: Tensor
    role: Role
    base: Tensor
    base_role: Role
    #: Whether it carries the 1/depth of a residual branch.
    ends_branch: bool = False

    @property
    def start(self) -> float:
        widens = self.role.fan_out != self.base_role.fan_out
        return self.role.start(widens) / self.base_role.start(widens)

    @property
    def eps(self) -> float:
        return self.role.gradient / self.base_role.gradient

    def lr(self, kind: str, group: dict[str, Any]) -> float:
        base = self.base_role.rate(kind) * adjustment(kind, group, self.base)
        return base / (self.role.rate(kind) * adjustment(kind, group, self.tensor))


def plan(model: Layout, base: Layout) -> dict[Tensor, Change]:
    """By parameter, but for those of no known role that stay as they are or are not trained."""
    twins = counterparts(model.modules, base.modules)
    ours, theirs = dict(model.roles), dict(base.roles)
    _fold_tied_heads(model, base, twins, ours, theirs)
    ends = _fold_branches(model, base, twins, ours, theirs)
    changes = {}
    for tensor, (twin, depth) in twins.items():
        if tensor in ours and twin in theirs:
            role, other = replace(ours[tensor], depth=depth), theirs[twin]
            if not (role.scale and other.scale):
                # Behind a gate that starts shut, the constants say nothing.
                role, other = replace(role, scale=1.0), replace(other, scale=1.0)
            changes[tensor] = Change(tensor, role, twin, other, tensor in ends)
        elif tensor.requires_grad and (tensor.shape != twin.shape or depth != 1):
            raise LadderError(
                f"No rule is known for `{model.modules.tensors[tensor]}`: on these inputs it is "
                "not the plain weight of one dense, convolutional or recurrent layer, nor an "
                "embedding. Pass inputs that reach it, store it plainly and untied, or freeze it."
            )
    return changes


def _fold_tied_heads(
    model: Layout, base: Layout, twins: dict[Tensor, Counterpart], ours: Roles, theirs: Roles
) -> None:
    """An embedding keeps its size and its rate, so the logits need a 1/width from elsewhere."""
    for table, head in model.tied_heads.items():
        twin = twins[table].tensor
        if (base_head := base.tied_heads.get(twin)) is None:
            raise LadderError("The readout is tied to an embedding, but not in `base`. Tie both.")
        reach = abs(head.scale) * head.fan_in / ours[table].scale
        base_reach = abs(base_head.scale) * base_head.fan_in / theirs[twin].scale
        if head.gains and base_head.gains:
            ours |= _rescaled(model, head.gains, reach)
            theirs |= _rescaled(base, base_head.gains, base_reach)
        elif not math.isclose(reach, base_reach, rel_tol=1e-5):
            raise LadderError(
                f"The readout `{model.modules.layer_name([table])}` is tied to an embedding, and "
                "no plain gain that only it reads stands before it. Multiply the logits by "
                f"{base_reach / reach:g}, in `forward` or in a forward hook on the readout, and "
                "call again."
            )


def _fold_branches(
    model: Layout, base: Layout, twins: dict[Tensor, Counterpart], ours: Roles, theirs: Roles
) -> set[Tensor]:
    """With k times as many blocks, each must add 1/k as much to the stream (CompleteP)."""
    depths = {tensor: twin.depth for tensor, twin in twins.items()}
    # Reversed, so that a branch wins over the sums inside it.
    base_terms = {term.last: term for terms in reversed(base.uses.sums) for term in terms}
    ends: set[Tensor] = set()
    for branch, last in _branches(model, depths):
        if (other := base_terms.get(twins[last].tensor)) is None:
            raise _no_stream(model, last)
        depth = depths[last]
        if branch.gains and other.gains:
            ours |= _rescaled(model, branch.gains, depth)
            theirs |= _rescaled(base, other.gains, 1.0)
            ends |= branch.gains.keys()
        elif not math.isclose(branch.factor * depth, other.factor, rel_tol=1e-5):
            raise LadderError(
                f"The residual branch with `{model.modules.tensors[last]}` ends in no weight "
                "layer or plain gain that could carry the depth. Multiply each such branch by "
                f"{other.factor / (branch.factor * depth):g} before it is added, in `forward` or "
                "in a forward hook, and call again."
            )
    return ends


def _branches(model: Layout, depths: dict[Tensor, float]) -> list[tuple[Term, Tensor]]:
    """Those of the blocks whose number differs, each with its last parameter."""
    branches, left = [], {tensor for tensor in model.uses.parameters if depths.get(tensor, 1) != 1}
    for source, *terms in model.uses.sums:
        # After a normalisation or an activation, a sum begins inside the block before.
        if source.last is not None and depths.get(source.last, 1) != 1:
            continue
        for term in terms:
            if (last := term.last) is not None and last in left:
                branches.append((term, last))
                left -= {tensor for tensor in term.parameters if depths.get(tensor) == depths[last]}
    if left:
        raise _no_stream(model, next(t for t in model.uses.parameters if t in left))
    return branches


def _rescaled(layout: Layout, scales: dict[Tensor, float], factor: float) -> Roles:
    known = {tensor: scale for tensor, scale in scales.items() if tensor in layout.roles}
    return {t: replace(layout.roles[t], scale=abs(s) * factor) for t, s in known.items()}


def _no_stream(model: Layout, tensor: Tensor) -> LadderError:
    return LadderError(
        f"The model and `base` differ in how many layers like `{model.modules.tensors[tensor]}` "
        "they have, but these do not each add a branch to one residual stream. Write each block "
        "as `x + f(norm(x))`, as `norm_first=True` does, or tune a `base` with as many of them."
    )
