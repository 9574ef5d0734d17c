"""The reproductions by name. Each module is imported only when it runs."""

from importlib import import_module

from nhl_lightning.experiments.reproduce.result import Result

REPRODUCTIONS = {
    "linear": "deep linear networks follow the infinite-width curve (Figure 2)",
    "relu": "a ReLU network's second kernel aligns with its target (Figure 3)",
    "convergence": "outputs and kernels approach the limit as width grows (Theorem 18)",
    "approximation": "sampling m neurons a layer costs a squared error of 1/m (Theorem 9)",
    "depth-separation": "a third layer fits a pyramid at lower complexity (Propositions 13, 14)",
    "regimes": "mean-field scaling learns features on digits, and NTK scaling does not",
    "equilibrium": "wide equilibrium networks are Gaussian processes (Gao et al., Figure 5)",
}


def reproduce(name: str, *, quick: bool) -> Result:
    """Run one of `REPRODUCTIONS`."""
    module = import_module(f"{__package__}.{name.replace('-', '_')}")
    result: Result = module.run(quick)
    return result
