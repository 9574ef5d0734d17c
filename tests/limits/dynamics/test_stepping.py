from nhl_lightning.limits.dynamics.flow import Flow
from nhl_lightning.limits.dynamics.problem import read_problem
from nhl_lightning.limits.dynamics.stepping import FixedSteps, Leg
from tests.limits.flows import curve


def test_euler_steps_that_raise_the_loss_are_repeated_shorter():
    inputs, targets = curve()
    options = {"depth": 3, "bias_std": 1, "bias_lr": 0, "probe": None, "loss": "mse"}
    flow = Flow(read_problem(inputs, 10 * targets, 4, activation="relu", **options), [32, 32], 0)
    plain, guarded = (
        flow.loss(
            FixedSteps((Leg(0, 4, 2, "euler"),), guard).advance(
                flow, flow.start, 0, 4, lambda _: None
            )
        )
        for guard in (False, True)
    )
    assert guarded < flow.loss(flow.start) < plain
