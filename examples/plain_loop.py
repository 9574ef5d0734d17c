"""Track a residual network in a plain PyTorch loop, with no Trainer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter

from nhl_lightning import Tracker


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Network(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(16, width), nn.Linear(width, 4)
        self.blocks = nn.Sequential(Block(width), Block(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x)))


def draw(rows: int) -> tuple[Tensor, Tensor]:
    """The class is the signs of two products, which no linear feature predicts."""
    x = torch.randn(rows, 16)
    return x, (x[:, 0] * x[:, 1] > 0) + 2 * (x[:, 2] * x[:, 3] > 0)


def main(steps: int = 600) -> Tracker:
    torch.manual_seed(0)
    net = Network()
    optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)
    with SummaryWriter("logs/plain_loop") as writer:
        tracker = Tracker(net, *draw(256), held_out=draw(256), logger=writer, optimizer=optimizer)
        for step in range(1, steps + 1):
            x, y = draw(128)
            optimizer.zero_grad()
            F.cross_entropy(net(x), y).backward()
            optimizer.step()
            if step % 25 == 0:
                tracker.measure(step)
        tracker.close()
    print(tracker.summary)
    tracker.history.to_csv("logs/plain_loop/history.csv")
    tracker.history.plot().savefig("logs/plain_loop/curves.png")
    return tracker


if __name__ == "__main__":
    main()
