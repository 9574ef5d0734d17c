"""The parts of the NHL-ODE solver. `limits.solver` is the way in."""
