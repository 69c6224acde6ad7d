"""The networks that Demur can train from scratch."""

from torch import Tensor, nn


class LeNet5(nn.Sequential):
    """LeCun et al., 1998, with ReLU and average pooling."""

    def __init__(self, shape: tuple[int, int, int], classes: int) -> None:
        height, width, channels = shape
        positions = (((height - 4) // 2 - 4) // 2) * (((width - 4) // 2 - 4) // 2)
        super().__init__(
            nn.Conv2d(channels, 6, 5), nn.ReLU(), nn.AvgPool2d(2),
            nn.Conv2d(6, 16, 5), nn.ReLU(), nn.AvgPool2d(2),
            nn.Flatten(),
            nn.Linear(16 * positions, 120), nn.ReLU(),
            nn.Linear(120, 84), nn.ReLU(),
            nn.Linear(84, classes),
        )  # fmt: skip


class WideResNet(nn.Module):
    """Zagoruyko and Komodakis, 2016. `depth` is 6n + 4, for n blocks in each of three stages."""

    def __init__(self, depth: int, widening: int, channels: int, classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(channels, 16, 3, padding=1)]
        width = 16
        for stage, stage_width in enumerate((16 * widening, 32 * widening, 64 * widening)):
            for block in range((depth - 4) // 6):
                layers.append(_Block(width, stage_width, stride=2 if stage and not block else 1))
                width = stage_width
        self.body = nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU())
        self.classifier = nn.Linear(width, classes)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.body(images).mean(dim=(2, 3)))
        return logits


class _Block(nn.Module):
    """A pre-activation residual block. The convolutions have biases, as in the thesis."""

    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            nn.BatchNorm2d(width_in), nn.ReLU(), nn.Conv2d(width_in, width, 3, stride, padding=1),
            nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1),
        )  # fmt: skip
        reshapes = stride != 1 or width_in != width
        self.shortcut = nn.Conv2d(width_in, width, 1, stride) if reshapes else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        result: Tensor = self.residual(maps) + self.shortcut(maps)
        return result
