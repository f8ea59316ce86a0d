"""Each attention block as its paper writes it, step by step, on the parameters of our block."""

import torch
from torch.nn import functional as F


def _batch_norm(norm, x):
    return F.batch_norm(x, None, None, norm.weight, norm.bias, training=True)


def _pointwise(layer, x):
    return F.conv2d(x, layer.weight.flatten(1)[:, :, None, None], layer.bias)


def _spatial_gate(gate, x):
    pooled = torch.cat([x.max(1, keepdim=True).values, x.mean(1, keepdim=True)], 1)
    return x * _batch_norm(gate.norm, F.conv2d(pooled, gate.conv.weight, padding=3)).sigmoid()


def se(block, x):
    return x * _pointwise(block.mlp[2], _pointwise(block.mlp[0], F.adaptive_avg_pool2d(x, 1)).relu()).sigmoid()


def eca(block, x):
    pooled = F.adaptive_avg_pool2d(x, 1).flatten(1)[:, None]
    return x * F.conv1d(pooled, block.conv.weight, padding="same").sigmoid()[:, 0, :, None, None]


def cbam(block, x):
    def mlp(pooled):
        return _pointwise(block.mlp[2], _pointwise(block.mlp[0], pooled).relu())

    x = x * (mlp(F.adaptive_avg_pool2d(x, 1)) + mlp(F.adaptive_max_pool2d(x, 1))).sigmoid()
    return _spatial_gate(block.spatial, x)


def triplet(block, x):
    channel_width = _spatial_gate(block.gates[0], x.transpose(1, 2).contiguous()).transpose(1, 2).contiguous()
    height_channel = _spatial_gate(block.gates[1], x.transpose(1, 3).contiguous()).transpose(1, 3).contiguous()
    return (channel_width + height_channel + _spatial_gate(block.gates[2], x)) / 3


def ema(block, x):
    batch, channels, height, width = x.shape
    grouped = x.reshape(batch * block.groups, channels // block.groups, height, width)
    strips = torch.cat([grouped.mean(3, keepdim=True), grouped.mean(2, keepdim=True).transpose(2, 3)], 2)
    rows, columns = _pointwise(block.strip, strips).split([height, width], 2)
    gated = grouped * rows.sigmoid() * columns.transpose(2, 3).sigmoid()
    first = F.group_norm(gated, gated.shape[1], block.norm_weight, block.norm_bias)
    second = F.conv2d(grouped, block.conv_weight, block.conv_bias, padding=1)

    def weigh(pooled, other):
        return F.adaptive_avg_pool2d(pooled, 1).flatten(1).softmax(1)[:, None] @ other.flatten(2)

    weights = (weigh(first, second) + weigh(second, first)).reshape(-1, 1, height, width)
    return (grouped * weights.sigmoid()).reshape(x.shape)


def coord(block, x):
    conv, norm, _ = block.squeeze
    strips = torch.cat([x.mean(3, keepdim=True), x.mean(2, keepdim=True).transpose(2, 3)], 2)
    rows, columns = F.hardswish(_batch_norm(norm, _pointwise(conv, strips))).split(list(x.shape[2:]), 2)
    return x * _pointwise(block.rows, rows).sigmoid() * _pointwise(block.columns, columns.transpose(2, 3)).sigmoid()


def simam(block, x):
    deviation = (x - x.mean((2, 3), keepdim=True)) ** 2
    variance = deviation.sum((2, 3), keepdim=True) / (x.shape[2] * x.shape[3] - 1)
    return x * (deviation / (4 * (variance + 1e-4)) + 0.5).sigmoid()


TEXTBOOK = {form.__name__: form for form in (se, eca, cbam, triplet, ema, coord, simam)}
