"""Spectral lines and a lengthscale for regression data, so that a start depends little on the seed."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.parameters import location_and_spread

MIN_CYCLES = 2.0  # anything slower is trend
OVERSAMPLING = 4
MIN_PROMINENCE = 20.0  # a line's power over its background; by chance, white noise reaches about half of this
MAX_COLUMNS = 16


class Lines(NamedTuple):
    """The trend and the sharp peaks of a spectrum, trend first, then by falling power.

    :param frequencies: ``J x d``, in radians per unit of the inputs.
    :param shares: ``J``: the share of the targets' variance that each explains.
    """

    frequencies: Tensor
    shares: Tensor


def regression_pair(x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """Inputs ``n x d`` and standardized targets ``n x T`` on the CPU in float64, if one set of rows serves them all."""
    if y is None or x.size(-2) != y.size(-2) or x.size(-2) < 8:
        return None
    members = x.reshape(-1, *x.shape[-2:])
    if not (members == members[0]).all():
        return None
    y = y.movedim(-2, 0).flatten(1).double().cpu()
    location, spread = location_and_spread(y)
    y = (y - location) / spread
    return (members[0].double().cpu(), y) if y.any() else None


def find_lines(x: Tensor, y: Tensor, max_lines: int) -> Lines | None:
    """Periodic components along the axes, by least squares, so that the rows may be spaced unevenly.

    The strongest peak of the Lomb-Scargle periodogram is fitted and removed until one no longer stands out from its
    neighbourhood. So a chirp or a step, whose spectra are broad, gives none.

    >>> x = torch.rand(200, 1, dtype=torch.float64)
    >>> round(find_lines(x, torch.sin(40 * x), 4).frequencies[1].item())
    40
    """
    location, spread = location_and_spread(x)
    z = (x - location) / spread
    if x.size(-1) > MAX_COLUMNS or max_lines < 2:
        return None
    scans = {j: _Scan(z[:, j], x.size(-1)) for j in range(x.size(-1)) if len(z[:, j].unique()) >= 16}
    design = torch.cat([torch.ones_like(z[:, :1]), z, z**2], -1)
    residual = _residual(design, y)
    total = y.square().sum()
    frequencies, shares = [torch.zeros_like(z[0])], [1 - residual.square().sum() / total]
    while scans and len(frequencies) < max_lines and len(x) > 2 * design.size(-1) + 8:
        powers = {j: scan.power(residual) * scan.open for j, scan in scans.items()}
        column = max(powers, key=lambda j: powers[j].max().item())
        scan, peak = scans[column], int(powers[column].argmax())
        frequency = scan.refine(peak, design, residual)
        wider = torch.cat([design, _waves(frequency * scan.z)], -1)
        left = _residual(wider, y)
        gain = residual.square().sum() - left.square().sum()
        around = scan.power(left)[max(peak - 8 * OVERSAMPLING, 0) : peak + 8 * OVERSAMPLING]
        background = max(around.quantile(0.75).item(), 2 * left.square().sum().item() / len(x))
        if peak == 0 or gain < 1e-4 * total or gain < MIN_PROMINENCE * background:
            if not scan.pass_over(peak):
                del scans[column]
            continue
        design, residual = wider, left
        frequencies.append(frequency * torch.eye(x.size(-1), dtype=x.dtype)[column])
        shares.append(gain / total)
    return Lines(torch.stack(frequencies) / spread, torch.stack(shares)) if len(shares) > 1 else None


def _waves(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), angle.sin()], -1)


def _residual(design: Tensor, y: Tensor) -> Tensor:
    return y - design @ torch.linalg.lstsq(design, y, driver="gelsd").solution


class _Scan:
    """The periodogram along one standardized column."""

    def __init__(self, z: Tensor, num_dims: int) -> None:
        self.z = z
        span = (z.max() - z.min()).item()
        cycles = min(span / z.unique().diff().median().item() / 2, 1024 if num_dims == 1 else 64)
        self.step = 2 * math.pi / span / OVERSAMPLING
        self.grid = self.step * torch.arange(MIN_CYCLES * OVERSAMPLING, max(cycles, 4) * OVERSAMPLING, dtype=z.dtype)
        self.waves = _waves((self.grid.unsqueeze(-1) * z).float()).mT  # frequencies x 2 x n
        self.inverse_gram = torch.linalg.pinv(self.waves @ self.waves.mT, rtol=1e-3, hermitian=True)
        self.open = torch.ones(len(self.grid), dtype=torch.bool)
        self.passes = 0

    def power(self, y: Tensor) -> Tensor:
        """The sum of squares that a sinusoid explains at each frequency."""
        overlap = self.waves @ y.float()
        return (overlap * (self.inverse_gram @ overlap)).sum((-1, -2)).double()

    def pass_over(self, peak: int) -> bool:
        """Rule out a broad peak, which may hide a line. Return whether to go on with this column."""
        self.open[max(peak - 2 * OVERSAMPLING, 0) : peak + 2 * OVERSAMPLING] = False
        self.passes += 1
        return self.passes < 4

    def refine(self, peak: int, design: Tensor, y: Tensor) -> Tensor:
        """The frequency near a grid point that fits best beside the columns of ``design``."""
        candidates = self.grid[peak] + self.step * torch.linspace(-1, 1, 65, dtype=y.dtype)
        waves = _residual(design, _waves(candidates * self.z.unsqueeze(-1)).flatten(1)).unflatten(1, (-1, 2))
        waves = waves.permute(1, 2, 0)
        overlap = waves @ y
        power = (overlap * (torch.linalg.pinv(waves @ waves.mT, hermitian=True) @ overlap)).sum((-1, -2))
        return candidates[power.argmax()]


def starting_lengthscale(x: Tensor, y: Tensor | None, unit: Tensor) -> Tensor:
    r"""A lengthscale in proportion to ``unit``: :math:`\sqrt{d} / 2` of it, or less if the targets ask for that.

    The candidates are halved in turn and scored by an RBF GP's marginal likelihood on at most 256 rows, or 512 of
    one column.
    """
    default = unit * 0.5 * x.size(-1) ** 0.5
    pair = regression_pair(x, y)
    if pair is None:
        return default
    rows = torch.randperm(len(pair[0]), device="cpu")[: 512 if x.size(-1) == 1 else 256]
    z, y = pair[0][rows] / default.reshape(-1, default.size(-1))[0].double().cpu(), pair[1][rows]
    squared_distance = torch.cdist(z - z.mean(0), z - z.mean(0)).square()
    ratios = torch.logspace(-4, 1, 11, dtype=z.dtype).unsqueeze(-1)  # of the noise to the signal
    losses = []
    for halvings in range(7 if x.size(-1) == 1 else 3):
        values, vectors = torch.linalg.eigh(torch.exp(-0.5 * squared_distance * 4**halvings))
        spectrum = values.clamp_min(0) + ratios
        signal = ((vectors.mT @ y).square().mean(-1) / spectrum).mean(-1)
        loss = 0.5 * (len(z) * signal.log() + spectrum.log().sum(-1)).min()
        losses.append(loss + 2.0 * halvings)  # a shorter one must win clearly
    return default / 2 ** int(torch.stack(losses).argmin())
