"""A small residual convolutional network, with batch norms that are not the identity."""

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)
        self.conv2, self.norm2 = nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.act(self.norm1(self.conv1(x)))
        return self.act(x + self.norm2(self.conv2(y)))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.act = nn.Conv2d(3, 6, 3, padding=1), nn.LeakyReLU(0.1)
        self.pool, self.blocks = nn.AvgPool2d(3, 2, padding=1), nn.Sequential(Residual(6), Residual(6))
        self.up, self.mix = nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(6, 4, 1)
        self.head = nn.Linear(4 * 8 * 8, 10)

    def forward(self, x):
        x = self.blocks(self.pool(self.act(self.stem(x))))
        return self.head(self.mix(self.up(x)).flatten(1))


def build(seed=0):
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        model = ConvNet().eval()
        for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
            for values in (norm.weight, norm.running_var):
                values.uniform_(0.5, 1.5)
            for values in (norm.bias, norm.running_mean):
                values.normal_(0, 0.2)
        return model, torch.randn(2, 3, 8, 8)
