"""A run's curves, thinned so that they take bounded memory."""

from dataclasses import dataclass, field

_MOST_POINTS = 128


@dataclass
class History:
    """Evenly spaced measurements from the first on, followed by the latest."""

    steps: list[int] = field(default_factory=list)
    #: For each step, the numbers by "quantity/part".
    points: list[dict[str, float]] = field(default_factory=list)
    #: How many measurements there have been, and how many lie between two kept ones.
    seen: int = 0
    stride: int = 1

    def add(self, step: int, numbers: dict[str, float]) -> None:
        if self.seen and (self.seen - 1) % self.stride:
            del self.steps[-1], self.points[-1]
        if len(self.steps) >= _MOST_POINTS:
            self.steps, self.points, self.stride = (
                self.steps[::2],
                self.points[::2],
                2 * self.stride,
            )
        self.steps.append(step)
        self.points.append(numbers)
        self.seen += 1

    def curves(self, quantity: str) -> dict[str, list[float]]:
        """By part."""
        tags = [tag for tag in self.points[-1] if tag.startswith(f"{quantity}/")]
        return {
            tag.partition("/")[2]: [point.get(tag, float("nan")) for point in self.points]
            for tag in tags
        }
