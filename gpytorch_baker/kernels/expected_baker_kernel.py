from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..bridge import Bridge
from ..copulas import GaussianCopula, IndependenceCopula
from .feature_kernel import is_same_input
from .spectral_kernel import SpectralKernel


class NormalBridge(Bridge):
    """A bridge that is integrated in closed form rather than drawn from, which needs jointly Normal pairs."""

    def __init__(self, shape: Sequence[int], **options: Any) -> None:
        super().__init__(shape, **options)
        if self.family not in (GaussianCopula, IndependenceCopula) or self.gradient != "pathwise":
            raise ValueError(
                "The closed form needs copula='gaussian' or 'independence', and has no use for gradient='score'. "
                "BaKerKernel takes every option."
            )

    @property
    def is_random(self) -> bool:
        return False

    def moments(self, prior_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The means and standard deviations, shaped as a draw, and the correlations, ``batch_shape x shape``."""
        mean = self._scaled(self._correlated(self.noise if self.loc is None else self.loc), prior_scale)
        if self.training and mean.requires_grad:
            self._monitor.watch_frequencies(mean)
            self.mark_used(mean)
            self.note_training(mean)
        copula = self.copula
        rho = (
            copula.rho if isinstance(copula, GaussianCopula) else self.noise.select(self.pair_dim, 0) + self.stationary
        )
        scale = self.scale
        if self.prior_correlation:  # split w' into a part that is collinear with w, and an independent one
            first, second = scale.unbind(self.pair_dim)
            shared = self._correlated(torch.stack([first, rho * second], self.pair_dim))
            own = (1 - self.prior_correlation**2) * (1 - rho.square()) * second.square()
            scale = torch.stack([first, (shared.select(self.pair_dim, 1).square() + own).sqrt()], self.pair_dim)
            rho = (shared / scale).select(self.pair_dim, 1)
        return mean, self._scaled(scale, prior_scale), rho


class ExpectedBaKerKernel(SpectralKernel):
    r"""The mean of :class:`BaKerKernel` over its draws, in closed form: deterministic, dense and of full rank.

    .. math::

        k(x, y) = \frac{1}{4} \sum_m a_m [G_m(x - y, 0) + G_m(0, x - y) + G_m(x, -y) + G_m(-y, x)]

        G(a, b) = E \cos(\omega^T a + \omega'^T b) = \cos(\mu^T a + \mu'^T b)
        \exp \Big( -\frac{1}{2} \sum_i (s_i^2 a_i^2 + s_i'^2 b_i^2 + 2 \rho_i s_i s_i' a_i b_i) \Big)

    This is a non-stationary spectral mixture, with the bridge's KL as its regularizer. With ``stationary=True`` it is
    the usual spectral mixture. It costs a few dense matrices per pair, so keep the pairs few.

    :param num_dims: The number of (active) input columns.
    :param num_pairs: The number of mixture components.
    :param options: As for :class:`BaKerKernel`, with a Gaussian or independence copula.

    >>> kernel = ExpectedBaKerKernel(1, posterior="prior", stationary=True)  # the RBF kernel
    >>> round(kernel(torch.zeros(1), torch.ones(1)).to_dense().item(), 4)
    0.6065
    """

    bridge: NormalBridge
    _bridge_class = NormalBridge

    def __init__(self, num_dims: int, *, num_pairs: int = 4, **options: Any) -> None:
        super().__init__(num_dims, num_pairs, **options)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        # The exponent is a difference of squares, which float32 cannot hold when the lengthscale is short.
        is_symmetric = not diag and is_same_input(x1, x2)
        a, b = (self._centered(x).double().unsqueeze(-3) for x in (x1, x2))  # ... x 1 x n x d
        location, scale = self._prior()
        mean, stddev, rho = self.bridge.moments(scale)
        means, stddevs = ((value.double().unsqueeze(-2).unbind(-4)) for value in (location + mean, stddev))
        root = (0.5 * self.raw_amplitudes.double().log_softmax(-1)).exp()[..., None, None] / len(means)

        def product(left: Tensor, right: Tensor) -> Tensor:
            return (left * right).sum(-1) if diag else left @ right.mT

        def waves(x: Tensor, i: int) -> Tensor:
            angle = (x * means[i]).sum(-1, keepdim=True)
            return root * torch.cat([angle.cos(), angle.sin()], -1)

        def term(i: int, j: int) -> Tensor:
            r"""The sum over the pairs of :math:`a_m E \cos(\omega_i x - \omega_j y)`."""
            u, v = a * stddevs[i], b * stddevs[j]
            uu, vv = (-0.5 * w.square().sum(-1, keepdim=True) for w in (u, v))
            left = torch.cat([u if i == j else u * rho.double().unsqueeze(-2), uu, torch.ones_like(uu)], -1)
            exponent = product(left, torch.cat([v, torch.ones_like(vv), vv], -1))
            dtype = self.raw_lengthscale.dtype
            decay = exponent.to(dtype).clamp_min(-80).exp()  # denormal numbers are slow
            return (decay * product(waves(a, i), waves(b, j)).to(dtype)).sum(-2 if diag else -3)

        if len(means) == 1:
            return term(0, 0)
        cross = term(0, 1)
        return term(0, 0) + term(1, 1) + cross + (cross.mT if is_symmetric else term(1, 0))
