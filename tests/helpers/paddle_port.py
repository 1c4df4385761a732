"""The transformer and the convolutional network in Paddle, with the same names as in torch."""

import math

import paddle
from paddle import nn
from paddle.nn import functional as F

from helpers.transformer import HEADS, WIDTH, WORDS


class Norm(nn.Layer):
    def __init__(self, ddof=0):
        super().__init__()
        self.weight, self.unbiased = self.create_parameter([WIDTH]), bool(ddof)

    def forward(self, x):
        variance = x.var(-1, unbiased=self.unbiased, keepdim=True)
        return (x - x.mean(-1, keepdim=True)) / paddle.sqrt(variance + 1e-5) * self.weight


class Attention(nn.Layer):
    def __init__(self, axis=-1, masked=True, width=WIDTH // HEADS):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.axis, self.masked, self.width = axis, masked, width

    def forward(self, x):
        q, k, v = self.qkv(x).reshape([0, 0, 3, HEADS, -1]).transpose([2, 0, 3, 1, 4])
        scores = paddle.matmul(q, k, transpose_y=True) / math.sqrt(self.width)
        if self.masked:
            scores += paddle.triu(paddle.full([x.shape[1]] * 2, -1e9), 1)
        return self.out((F.softmax(scores, self.axis) @ v).transpose([0, 2, 1, 3]).flatten(2))


class Block(nn.Layer):
    def __init__(self, options):
        super().__init__()
        self.norm1, self.attention = Norm(**options("norm1")), Attention(**options("attention"))
        self.norm2 = nn.LayerNorm(WIDTH, options("norm2").get("eps", 1e-5))
        self.mlp = nn.Sequential(
            ("up", nn.Linear(WIDTH, 4 * WIDTH)),
            ("act", nn.GELU(options("mlp.act").get("tanh", False))),
            ("down", nn.Linear(4 * WIDTH, WIDTH)),
        )

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Positions(nn.Layer):
    def __init__(self, start=0):
        super().__init__()
        self.start = start

    def forward(self, x):
        places = paddle.arange(self.start, self.start + x.shape[1], dtype="float32")
        angles = places[:, None] * paddle.exp(-math.log(100) * paddle.linspace(0, 1, WIDTH // 2))
        return x + paddle.concat([angles.sin(), angles.cos()], -1)


class Residual(nn.Layer):
    def __init__(self, options):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2D(6, 6, 3, padding=1) for _ in range(2))
        eps = [options(name).get("eps", 1e-5) for name in ("norm1", "norm2")]
        self.norm1, self.norm2 = (nn.BatchNorm2D(6, epsilon=each) for each in eps)
        self.act = nn.ReLU()

    def forward(self, x):
        y = self.act(self.norm1(self.conv1(x)))
        return self.act(x + self.norm2(self.conv2(y)))


class ConvNet(nn.Layer):
    def __init__(self, options):
        super().__init__()
        self.stem = nn.Conv2D(3, 6, 3, 2, "SAME" if options("stem") else 1)
        self.act = nn.LeakyReLU(options("act").get("slope", 0.1))
        self.pool = nn.AvgPool2D(3, 2, 1, exclusive=bool(options("pool")))
        self.blocks = blocks(Residual, options)
        self.up = nn.Upsample(scale_factor=2, mode=options("up").get("mode", "bilinear"))
        self.mix, self.head = nn.Conv2D(6, 4, 1), nn.Linear(4 * 8 * 8, 10)
        self.order = [0, 2, 3, 1] if options("head") else [0, 1, 2, 3]

    def forward(self, x):
        x = self.blocks(self.pool(self.act(self.stem(x))))
        return self.head(self.mix(self.up(x)).transpose(self.order).flatten(1))


def blocks(kind, options):
    return nn.Sequential(*(kind(lambda name, i=i: options(f"blocks.{i}.{name}")) for i in range(2)))


def loaded(port, weights):
    for path, layer in port.named_sublayers():
        for name, each in layer.named_parameters(include_sublayers=False):
            x = weights[f"{path}.{name.replace('_mean', 'running_mean').replace('_variance', 'running_var')}"]
            each.set_value(x.T.copy() if isinstance(layer, nn.Linear) else x)
    port.eval()
    return port


def transformer(weights, options):
    port = nn.Sequential(
        ("words", nn.Embedding(WORDS, WIDTH)),
        ("positions", Positions(**options("positions"))),
        ("blocks", blocks(Block, options)),
        ("norm", nn.LayerNorm(WIDTH)),
        ("head", nn.Linear(WIDTH, WORDS)),
    )
    return loaded(port, weights)


def convnet(weights, options):
    return loaded(ConvNet(options), weights)
