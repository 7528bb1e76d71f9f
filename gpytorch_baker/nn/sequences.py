"""Sequences of any lengths in one tensor, and networks whose results do not depend on the padding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.checks import check_count, check_tensor
from .._utils.host import is_traced
from .standardize import Standardize

LAYERS = ((32, 7, 1), (64, 5, 2), (64, 5, 2), (64, 5, 2))  # the filters of each convolution, its size and its stride


def pad_sequences(sequences: Sequence[Any]) -> Tensor:
    """``n`` arrays of ``channels x steps`` as one float32 tensor, ``n x (channels + 1) x most steps``.

    The last channel is 1 at the steps of a sequence, and 0 at the padding after them.

    >>> pad_sequences([[[5.0, 6.0]], [[7.0]]])[1]
    tensor([[7., 0.],
            [1., 0.]])
    """
    rows = [each if isinstance(each, Tensor) else torch.tensor(each) for each in sequences]
    for place, row in enumerate(rows):
        if row.dim() != 2 or not row.numel() or len(row) != len(rows[0]):
            found = f"{tuple(rows[0].shape)}" + (f" and number {place} is {tuple(row.shape)}" if place else "")
            raise ValueError(
                "Each sequence must be channels x steps, with the same channels and at least one step, but the first "
                f"is {found}. Transpose steps x channels, and give one channel as sequence[None]."
            )
    masked = [torch.cat([row.float(), torch.ones_like(row[:1]).float()]).mT for row in rows]
    return check_tensor("A sequence", nn.utils.rnn.pad_sequence(masked, batch_first=True).mT.contiguous())


def for_each_length(network: Callable[[Tensor], Tensor], padded: Tensor) -> Tensor:
    """``network`` on the sequences of each length, as ``n x channels x steps``, so that it meets no padding."""
    if is_traced(padded):
        raise TypeError("A graph cannot sort sequences by their lengths. Export the head alone, with backbone=False.")
    lengths, order = padded[:, -1].sum(-1).long().sort(stable=True)
    distinct, counts = (part.tolist() for part in lengths.unique_consecutive(return_counts=True))
    outputs = [network(rows[:, :-1, :n]) for n, rows in zip(distinct, padded[order].split(counts), strict=True)]
    return torch.cat(outputs)[order.argsort()]


def masked_moments(x: Tensor, mask: Tensor, dims: Any) -> tuple[Tensor, Tensor]:
    """The variance and the mean of ``n x channels x steps`` over ``dims``, where the mask ``n x 1 x steps`` is 1."""
    count = mask.sum(dims, keepdim=True)
    mean = (x * mask).sum(dims, keepdim=True) / count
    return (((x - mean).square() * mask).sum(dims, keepdim=True) / count).squeeze(dims), mean.squeeze(dims)


class MaskedBatchNorm1d(nn.BatchNorm1d):
    """Batch norm whose statistics leave out the steps where ``mask``, ``n x 1 x steps``, is 0."""

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        if not self.training or mask.all():
            return super().forward(x)
        steps, is_kept = x.mT, mask[:, 0] > 0
        return torch.zeros_like(steps).index_put((is_kept,), super().forward(steps[is_kept])).mT


class SequenceNetwork(nn.Module):
    """Strided convolutions over the steps and their place in the sequence, then the mean and the maximum over steps.

    It takes ``n x channels x steps``, or what :func:`pad_sequences` gives.

    >>> SequenceNetwork(3, 2)(torch.randn(5, 3, 20)).shape
    torch.Size([5, 2])
    """

    def __init__(self, num_channels: int, num_features: int) -> None:
        super().__init__()
        self.num_channels, width = check_count("num_channels", num_channels), num_channels + 1
        self.standardize, self.convolutions, self.norms = Standardize(num_channels), nn.ModuleList(), nn.ModuleList()
        for filters, size, stride in LAYERS:
            self.convolutions.append(nn.Conv1d(width, filters, size, stride, size // 2, bias=False))
            self.norms.append(MaskedBatchNorm1d(width := filters))
        self.readout = nn.Sequential(nn.Linear(2 * width, num_features, bias=False), nn.BatchNorm1d(num_features))

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.dim() != 3 or x.size(1) - self.num_channels not in (0, 1):
            raise ValueError(
                f"The network takes n x {self.num_channels} x steps, or what pad_sequences gives, but got "
                f"{tuple(x.shape)}."
            )
        return x[:, : self.num_channels], x[:, -1:] if x.size(1) > self.num_channels else torch.ones_like(x[:, :1])

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        values, mask = self._split(x)
        self.standardize(values.mT[mask[:, 0] > 0])  # its first input sets it

    def forward(self, x: Tensor) -> Tensor:
        values, mask = self._split(x)
        if is_traced(x):  # torch would refuse lengths at which a layer has a single step
            values, mask = (nn.functional.pad(part, (0, 2 ** len(LAYERS))) for part in (values, mask))
        place = (mask.cumsum(-1) - 0.5) / mask.sum(-1, keepdim=True)
        x = torch.cat([self.standardize(values.mT).mT, 2 * place - 1], 1) * mask
        for convolution, norm, (*_, stride) in zip(self.convolutions, self.norms, LAYERS, strict=True):
            mask = mask[..., ::stride]
            x = norm(convolution(x), mask).relu() * mask
        return self.readout(torch.cat([x.sum(-1) / mask.sum(-1), x.amax(-1)], -1))
