"""PyTorch models with the shapes of MiniLM, ResNet-50 and a SmolLM2 decoding step, and seeded random weights."""

import math

import torch
from torch import nn
from torch.nn import functional


def split_heads(x, depth):
    return x.unflatten(-1, (-1, depth)).transpose(1, 2)


def attend(q, k, v):
    """PyTorch runs its fused kernel, and exports it as the usual products and softmax."""
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class EncoderLayer(nn.Module):
    def __init__(self, width=384, hidden=1536):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        heads = (split_heads(project(x), 32) for project in (self.q, self.k, self.v))
        x = self.first_norm(x + self.out(attend(*heads)))
        return self.second_norm(x + self.mlp(x))


def minilm():
    layers = [nn.Embedding(30522, 384), nn.LayerNorm(384), *(EncoderLayer() for _ in range(6))]
    return nn.Sequential(*layers), (torch.randint(30522, (1, 128)),)


def convolution(channels, filters, size=1, stride=1):
    return nn.Sequential(nn.Conv2d(channels, filters, size, stride, size // 2, bias=False), nn.BatchNorm2d(filters))


class Bottleneck(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()
        narrow = [convolution(channels, width), nn.ReLU(), convolution(width, width, 3, stride), nn.ReLU()]
        self.main = nn.Sequential(*narrow, convolution(width, 4 * width))
        self.shortcut = nn.Identity() if channels == 4 * width else convolution(channels, 4 * width, 1, stride)

    def forward(self, x):
        return torch.relu(self.main(x) + self.shortcut(x))


def resnet50():
    layers, channels = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(count):
            layers.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
    return nn.Sequential(*layers, *head), (torch.randn(1, 3, 224, 224),)


def normalized(x):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5)


class DecoderLayer(nn.Module):
    def __init__(self, width=576, shared=192, hidden=1536):
        super().__init__()
        sizes = [(width, n) for n in (width, shared, shared, width, hidden, hidden)] + [(hidden, width)]
        self.q, self.k, self.v, self.out, self.gate, self.up, self.down = (nn.Linear(*n, bias=False) for n in sizes)

    def forward(self, x, angles, past_keys, past_values):
        def rotated(heads):
            return heads * angles.cos() + torch.cat([-heads[..., 32:], heads[..., :32]], -1) * angles.sin()

        q, k, v = (split_heads(project(normalized(x)), 64) for project in (self.q, self.k, self.v))
        keys, values = torch.cat([past_keys, rotated(k)], 2), torch.cat([past_values, v], 2)
        shared = (cache[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for cache in (keys, values))
        x = x + self.out(attend(rotated(q), *shared))
        inner = normalized(x)
        return x + self.down(functional.silu(self.gate(inner)) * self.up(inner)), keys, values


class Decoder(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embedding = nn.Embedding(49152, 576)
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(layers))

    def forward(self, token, angles, *past):
        x, present = self.embedding(token), []
        for layer, keys, values in zip(self.layers, past[::2], past[1::2], strict=True):
            x, *cache = layer(x, angles, keys, values)
            present += cache
        return functional.linear(normalized(x), self.embedding.weight), *present


def decoder(layers=30, length=256):
    past = [torch.randn(1, 3, length, 64) for _ in range(2 * layers)]
    return Decoder(layers), (torch.randint(49152, (1, 1)), torch.rand(64) * math.tau, *past)


MODELS = {"minilm": minilm, "resnet50": resnet50, "decoder": decoder}


def build(name):
    """The model and its inputs, the same in every process."""
    torch.manual_seed(0)
    module, inputs = MODELS[name]()
    return module.eval().requires_grad_(False), inputs
