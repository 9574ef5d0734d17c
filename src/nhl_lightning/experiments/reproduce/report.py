"""A reproduction's result as files, and its claims as text."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from nhl_lightning.experiments.reproduce.result import Claim, Control, Result
from nhl_lightning.results.markdown import rendered


def result_files(result: Result, name: str, *, quick: bool) -> dict[str, bytes]:
    """The contents of `name.png` and `name.json`."""
    content = {
        "name": name,
        "quick": quick,
        "versions": {package: version(package) for package in ("nhl-lightning", "torch")},
        "settings": result.settings,
        "claims": [asdict(claim) | {"held": bool(claim.held)} for claim in result.claims],
        "numbers": result.numbers,
    }
    record = json.dumps(_plain(content), indent=1) + "\n"
    return {f"{name}.png": rendered(result.figure), f"{name}.json": record.encode()}


def describe(claims: Sequence[Claim]) -> str:
    """Each claim with its verdict, its measured value, its criterion and its control."""
    return "\n".join(
        f"  {'held' if claim.held else 'NOT HELD':<8}  {claim.statement}\n"
        f"{'':12}measured:  {claim.measured}\n"
        f"{'':12}criterion: {claim.criterion}{_control(claim.control)}"
        for claim in claims
    )


def _control(control: Control | None) -> str:
    if control is None:
        return ""
    outcome = "PASSES TOO, so this run cannot tell" if control.held else "fails, as it should"
    return f"\n{'':12}control:   {control.case}: {control.measured}; {outcome}"


def _plain(value: Any) -> Any:
    """Builtins only. JSON has no NaN, so a value that is not finite becomes null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
