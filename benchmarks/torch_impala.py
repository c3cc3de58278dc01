"""The IMPALA encoder for Stable-Baselines3, channel-last because PyTorch is fastest that way."""

import itertools
from typing import Any

import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch.nn import Conv2d, Linear, ModuleList
from torch.nn.functional import max_pool2d, relu


class TorchImpala(BaseFeaturesExtractor):
    def __init__(self, space: Any) -> None:
        super().__init__(space, features_dim=256)
        self.stacks = ModuleList(
            ModuleList(Conv2d(inputs, width, 3, padding=1) for inputs in (before, *[width] * 4))
            for before, width in itertools.pairwise((3, 16, 32, 32))
        )
        self.dense = Linear(32 * 8 * 8, 256)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = images.contiguous(memory_format=torch.channels_last)
        for entry, *blocks in self.stacks:
            x = max_pool2d(entry(x), kernel_size=3, stride=2, padding=1)
            for first, second in zip(blocks[::2], blocks[1::2], strict=True):
                x = x + second(relu(first(relu(x))))
        return relu(self.dense(relu(x).flatten(1)))
