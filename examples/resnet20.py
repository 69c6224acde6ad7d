"""A factory for `--backbone examples.resnet20:ResNet20`: He et al.'s (2015) CIFAR ResNet-20."""

from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width_in: int, width: int) -> None:
        super().__init__()
        self.added = width - width_in
        self.conv1 = nn.Conv2d(width_in, width, 3, 2 if self.added else 1, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, maps: Tensor) -> Tensor:
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu()))
        if self.added:  # The shortcut halves the resolution and pads the channels with zeros.
            maps = functional.pad(
                maps[:, :, ::2, ::2], (0, 0, 0, 0, self.added // 2, self.added // 2)
            )
        return (residual + maps).relu()


class ResNet20(nn.Module):
    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(Block(width_in, width), Block(width, width), Block(width, width))
            for width_in, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(images)).relu())))
        logits: Tensor = self.linear(maps.mean(dim=(2, 3)))
        return logits
