"""Statistics taken across the contiguous axis, and then used."""

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.tools.bench.work import F32, Work, Workloads, randn

workload = Workloads()


def images(*shape: int, grad: bool = False) -> Tensor:
    return randn(*shape).contiguous(memory_format=torch.channels_last).requires_grad_(grad)


@workload
def standardise_columns() -> Work:
    return Work(lambda x: (x - x.mean(0)) / x.std(0), (randn(1000003, 48, dtype=F32),))


@workload
def instance_norm_channels_last() -> Work:
    return Work(lambda x: F.instance_norm(x).relu(), (images(32, 96, 100, 100),))


@workload
def group_norm_channels_last_train() -> Work:
    args = images(8, 320, 64, 64, grad=True), randn(320, grad=True), randn(320, grad=True)
    return Work(lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), args, train=True)


@workload
def softmax_over_time() -> Work:
    return Work(lambda x: x.softmax(1), (randn(16, 50000, 96),))


@workload
def batch_norm_channels_last_train() -> Work:
    def f(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, w, b, training=True).relu()

    args = images(64, 144, 56, 56, grad=True), randn(144, grad=True), randn(144, grad=True)
    return Work(f, args, train=True)


@workload
def rescale_few_features() -> Work:
    def f(x: Tensor) -> Tensor:
        low, high = x.amin(0), x.amax(0)
        return (x - low) / (high - low)

    return Work(f, (randn(5000000, 7, dtype=F32),))


@workload
def pool_over_time_train() -> Work:
    def f(x: Tensor, scores: Tensor) -> Tensor:
        weights = scores.softmax(1)
        mean = (weights * x).sum(1, keepdim=True)
        return torch.cat((mean, (weights * (x - mean).square()).sum(1, keepdim=True).sqrt()), -1)

    return Work(f, (randn(32, 3000, 384, grad=True), randn(32, 3000, 384, grad=True)), train=True)
