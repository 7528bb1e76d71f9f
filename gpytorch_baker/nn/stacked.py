"""A ``Sequential`` network under many sets of batch-norm statistics at once."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from unittest.mock import patch

import torch
from torch import Tensor, nn

from .._utils.host import has_forward_hooks, is_traced
from .sequences import MaskedBatchNorm1d
from .standardize import Standardize

CHUNK_SIZE = 2**24  # a bound on the entries of a chunk's activations, so that they stay in the CPU's cache
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
INCREASING = (nn.ReLU, nn.ReLU6, nn.Tanh, nn.Sigmoid, nn.Identity)
ROW_WISE = (  # in eval mode; subclasses may do anything, so they do not count
    *(*NORMS, *INCREASING, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Dropout, nn.Dropout1d, nn.Dropout2d),
    *(Standardize, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
    *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d),
)


def can_stack(network: nn.Module) -> bool:
    """Whether ``network`` is a chain of stock layers, each of which keeps one row per input."""
    return not any(map(has_forward_hooks, network.modules())) and all(
        type(layer) in ROW_WISE or (type(layer) is nn.Flatten and layer.start_dim > 0) for layer in _chain(network)
    )


def _chain(network: nn.Module) -> Iterator[nn.Module]:
    if type(network) is nn.Sequential:
        for layer in network:
            yield from _chain(layer)
    else:
        yield network


class StackedNetwork(nn.Module):
    r"""Evaluates a network that :func:`can_stack` under K sets of statistics, with the draws stacked as rows.

    What precedes the first batch norm runs once for all draws, images are channels-last, and the rows go through in
    small chunks. Max pooling moves ahead of the batch norm before it, and so shrinks that layer's work:

    .. math:: \max_i g(a x_i + b) = g(|a| \max_i (\mathrm{sign}(a) x_i) + b) \quad \text{for increasing } g

    :param network: In eval mode. Its layers are used, not copied.
    :param statistics: For each batch-norm layer, its means and variances: ``K x channels`` each.

    >>> norm = nn.BatchNorm1d(1, eps=1e-12).eval()
    >>> stacked = StackedNetwork(norm, {norm: (torch.tensor([[0.0], [1.0]]), torch.tensor([[1.0], [4.0]]))})
    >>> stacked(torch.tensor([[5.0]]), range(2)).flatten().tolist()
    [5.0, 2.0]
    """

    def __init__(self, network: nn.Module, statistics: Mapping[nn.Module, tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        steps: list[nn.Module] = []
        for layer in _chain(network):
            if layer in statistics:
                steps.append(_Affine(layer, *statistics[layer]))
            elif type(layer) is nn.ReLU and steps and isinstance(steps[-1], _Affine):
                steps.append(nn.ReLU(inplace=True))
            elif type(layer) is nn.MaxPool2d:
                _add_pooling(steps, layer)
            else:
                steps.append(layer)
        first = next(i for i, step in enumerate(steps) if isinstance(step, _Affine))
        self.stem, self.body = nn.Sequential(*steps[:first]), nn.ModuleList(steps[first:])
        self.width = max(means.size(-1) for means, _ in statistics.values())

    def forward(self, x: Tensor, draws: range) -> Tensor:
        """Map ``n x ...`` to ``len(draws) x n x ...``."""
        if is_traced(x):  # a graph cannot loop over the rows
            return self._run_body(self.stem(x), slice(draws.start, draws.stop))
        num_rows = max(CHUNK_SIZE // (self.width * math.prod(x.shape[2:])), 1)
        groups = [slice(k, min(k + num_rows, draws.stop)) for k in draws[::num_rows]]
        pieces = []
        for chunk in x.split(max(num_rows // len(draws), 1)):
            shared = self.stem(chunk)
            pieces.append(torch.cat([self._run_body(shared, group) for group in groups]))
        return torch.cat(pieces, 1)

    def _run_body(self, x: Tensor, draws: slice) -> Tensor:
        shape = (draws.stop - draws.start, x.size(0))
        for i, step in enumerate(self.body):
            if isinstance(step, _Affine):
                x = step(x.unflatten(0, shape) if i else x.unsqueeze(0), draws).flatten(0, 1)
            else:
                x = step(x)
        return x.unflatten(0, shape)


class _OtherRowsError(Exception):
    pass


def run_tiled(
    network: nn.Module, x: Tensor, statistics: Mapping[nn.Module, tuple[Tensor, Tensor]], draws: range
) -> Tensor | None:
    """Any network on a copy of ``x`` for each draw, as one batch: ``len(draws) x n x ...``. This is for an export.

    It gives None if a batch-norm layer has a ``forward`` of the user's, or does not get one row for each input.
    """
    shape, own = (len(draws), x.size(0)), slice(draws.start, draws.stop)

    def normalize(layer: nn.Module, rows: Tensor, *_: Tensor) -> Tensor:
        if rows.size(0) != shape[0] * shape[1]:
            raise _OtherRowsError
        return _Affine(layer, *statistics[layer])(rows.unflatten(0, shape), own).flatten(0, 1)

    if not all(type(layer) in (*NORMS, MaskedBatchNorm1d) for layer in statistics):
        return None
    with ExitStack() as stack, suppress(_OtherRowsError):
        for layer in statistics:
            stack.enter_context(patch.object(layer, "forward", functools.partial(normalize, layer)))
        return network(x.expand(len(draws), *x.shape).flatten(0, 1)).unflatten(0, shape)
    return None


class _Affine(nn.Module):
    """A batch-norm layer as one scale and shift per draw and channel, on ``draws x n x channels x ...``."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: nn.Module, means: Tensor, variances: Tensor) -> None:
        super().__init__()
        scale = (variances + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)  # type: ignore[operator]
        self.takes_images = isinstance(norm, nn.BatchNorm2d)
        self.register_buffer("scale", scale)
        self.register_buffer("shift", (0 if norm.bias is None else norm.bias) - means * scale)  # type: ignore[operator]

    def forward(self, x: Tensor, draws: slice) -> Tensor:
        index = (draws, *[None] * (x.dim() - 2))
        return torch.addcmul(self.shift[index], x.movedim(2, -1), self.scale[index]).movedim(-1, 2)


class _SignedPooling(nn.Module):
    """Max pooling in channels-last form, of ``sign * x`` if there is a sign for each channel."""

    sign: Tensor | None

    def __init__(self, pooling: nn.Module, sign: Tensor | None) -> None:
        super().__init__()
        self.pooling = pooling
        self.register_buffer("sign", sign)

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.sign is None else x * self.sign[:, None, None]
        return self.pooling(x.movedim(1, -1).contiguous().movedim(-1, 1))


def _add_pooling(steps: list[nn.Module], pooling: nn.Module) -> None:
    """Append ``pooling``, or put it ahead of the last batch norm if only increasing functions have come since."""
    i = max((i for i, step in enumerate(steps) if type(step) not in INCREASING), default=None)
    affine = None if i is None else steps[i]
    if i is None or not isinstance(affine, _Affine) or not affine.takes_images:
        steps.append(pooling)
        return
    sign = torch.ones_like(affine.scale[0]).masked_fill(affine.scale[0] < 0, -1)  # the same in every draw
    affine.scale = affine.scale.abs()
    steps.insert(i, _SignedPooling(pooling, sign if (sign < 0).any() else None))
