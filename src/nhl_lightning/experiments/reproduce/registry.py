"""The reproductions by name. Each module is imported only when it runs."""

from importlib import import_module
from inspect import signature
from numbers import Integral

from nhl_lightning.experiments.reproduce.result import Result

REPRODUCTIONS = {
    "linear": "deep linear networks follow the infinite-width curve (Figure 2)",
    "relu": "a ReLU network's kernel adapts to its target, if the inputs are centred (Figure 3)",
    "convergence": "outputs, kernels and neurons approach the limit (Theorem 18, Remark 19)",
    "approximation": "sampling m neurons a layer costs a squared error of 1/m (Theorem 9)",
    "rademacher": "fitting random signs stays under the Rademacher bound (Theorem 10)",
    "depth-separation": "a third layer fits a pyramid at lower complexity (Propositions 13, 14)",
    "regimes": "mean-field scaling learns features on digits, and NTK scaling does not",
    "transfer": "with scaled rates, the best rate stays as an MLP or a language model grows",
    "rkhs-norm": "the ladder's own norm tells true labels from shuffled ones, at any width",
    "equilibrium": "wide equilibrium networks are Gaussian processes (Gao et al., Figure 5)",
    "depth-width": "their depth and width limits commute (Gao et al., Lemmas 4.2 and F.2)",
}


def reproduce(name: str, *, quick: bool, seeds: int | None = None) -> Result:
    """Run one of `REPRODUCTIONS`. One that has no seeds to vary ignores `seeds`."""
    if name not in REPRODUCTIONS:
        raise ValueError(f"Unknown reproduction {name!r}. Pass one of: {', '.join(REPRODUCTIONS)}.")
    if seeds is not None and not (isinstance(seeds, Integral) and seeds >= 1):
        raise ValueError(f"`seeds` is {seeds!r}. Pass a whole number of at least 1, or None.")
    run = import_module(f"{__package__}.{name.replace('-', '_')}").run
    takes_seeds = seeds is not None and "seeds" in signature(run).parameters
    result: Result = run(quick, seeds=seeds) if takes_seeds else run(quick)
    return result
