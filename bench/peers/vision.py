"""The vision example in PyTorch: torchrun --standalone --nproc-per-node 2 bench/peers/vision.py --model vgg

Each rank keeps its own batch statistics, which is less work than ours: Python's SyncBatchNorm does not run on a CPU.
"""

import argparse

import torch
from ddp import time_steps
from mlp import FASHION_MNIST, read_split
from torch import nn


def convolution(channels: int, width: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Conv2d(channels, width, size, stride, padding=size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = convolution(channels, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = convolution(width, width), nn.BatchNorm2d(width)
        self.downsample = nn.Identity()
        if stride != 1:
            self.downsample = nn.Sequential(convolution(channels, width, 1, stride), nn.BatchNorm2d(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).add_(self.downsample(x)).relu_()


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = convolution(1, 16), nn.BatchNorm2d(16)
        self.layer1 = nn.Sequential(Block(16, 16, 1))
        self.layer2 = nn.Sequential(Block(16, 32, 2))
        self.layer3 = nn.Sequential(Block(32, 64, 2))
        self.fc = nn.Linear(64, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(images)).relu_())))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


class Vgg(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential()
        channels = 1
        for stage in ([32], [64, 64], [128, 128]):
            for width in stage:
                self.features.extend([convolution(channels, width), nn.BatchNorm2d(width), nn.ReLU(inplace=True)])
                channels = width
            self.features.append(nn.MaxPool2d(2))
        self.classifier = nn.Sequential(nn.Linear(channels * 9, 256), nn.ReLU(inplace=True), nn.Linear(256, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.features(images).flatten(1))


MODELS: dict[str, type[nn.Module]] = {"resnet": ResNet, "vgg": Vgg}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="resnet")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--max-steps", type=int, default=100)
    args = parser.parse_args()

    torch.manual_seed(0)
    images, labels = read_split(FASHION_MNIST, "train")
    images = images.view(-1, 1, 28, 28)

    def loss_of(model: nn.Module, own: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(images.index_select(0, own)), labels[own])

    batches = list(torch.randperm(len(labels)).split(args.batch_size))[: args.max_steps]
    time_steps(MODELS[args.model]().to(memory_format=torch.channels_last), loss_of, batches, 1e-3)


if __name__ == "__main__":
    main()
