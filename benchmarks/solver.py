"""The cost of `solve_nhl` against training one wide network, as a ratio of CPU times.

Run `python -m benchmarks.solver`. The two take turns, so a busy machine slows them alike.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from time import process_time

import torch
from torch import Tensor

from nhl_lightning import MeanFieldMLP, mean_field_param_groups, read_ladder, solve_nhl
from nhl_lightning.functional import layer_kernel

CASES = Path(__file__).parents[1] / "tests" / "limits" / "nhl_dynamics.json"
STEPS, TURNS = 400, 10


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096)
    width = parser.parse_args(arguments).width
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cases = {case["name"]: case for case in json.loads(CASES.read_text())["cases"]}
    case = cases["tanh_depth3"]
    inputs, targets, probe, truth = (torch.tensor(case[k]) for k in ("x", "y", "x_test", "kernels"))
    times, rate = case["times"], case["times"][-1] / STEPS

    network = MeanFieldMLP(1, width, activation="tanh")
    network.biases.requires_grad_(False)
    optimizer = torch.optim.SGD(mean_field_param_groups(network, inputs, rate))
    wanted, kernels = [round(time / rate) for time in times], []
    training, solving, estimating = 0.0, [], []
    solve_nhl(inputs, targets, [0.1], activation="tanh")  # Imports are not the solver's work.
    for step in range(1, STEPS + 1):
        start = process_time()
        optimizer.zero_grad()
        ((network(inputs)[:, 0] - targets).square().mean() / 2).backward()
        optimizer.step()
        training += process_time() - start
        if step in wanted:
            kernels.append(_kernels(network, probe))
        if step % (STEPS // TURNS) == 0:
            start = process_time()
            solution = solve_nhl(inputs, targets, times, activation="tanh", probe=probe)
            solving.append(process_time() - start)
            estimate = solution.kernel_error.max()
            estimating.append(process_time() - start)

    error = (solution.kernels - truth).abs().max()
    rows = [
        (f"{STEPS} steps at width {width}", training, (torch.stack(kernels) - truth).abs().max()),
        ("solve_nhl, default settings", mean(solving), error),
        (f"  with its error estimate ({estimate:.1e})", mean(estimating), error),
    ]
    print(f"{'tanh, depth 3, to time 20; one thread':<40}{'CPU s':>8}{'ratio':>8}  kernel error")
    for label, seconds, distance in rows:
        print(f"{label:<40}{seconds:8.2f}{training / seconds:8.1f}  {distance:.1e}")


def _kernels(network: MeanFieldMLP, probe: Tensor) -> Tensor:
    return torch.stack([layer_kernel(u) for u in read_ladder(network, probe).activations])


if __name__ == "__main__":
    main()
