import math
from typing import Any

import torch
from torch import Tensor

from .._checks import check_count
from ..bridge import Bridge
from ..copulas import Copula
from .bridged_kernel import take_kernel_keywords
from .feature_kernel import FeatureKernel


class BaKerKernel(FeatureKernel):
    r"""A non-stationary spectral kernel whose :math:`M` pairs of frequencies are random and learned.

    .. math::

        k(x, y) = \Phi(x)^T \Phi(y), \qquad \Phi_m(x) = \frac{1}{\sqrt{4 M}}
        [\cos \omega_m^T x + \cos \omega_m'^T x, \; \sin \omega_m^T x + \sin \omega_m'^T x]

    This is Eq. 6 of Xue and Wu, *BaKer-Nets*, with the phase integrated out, so there are :math:`F = 2 M` features.
    Inputs are measured from ``center``, and the prior's frequencies have scale ``1 / lengthscale``;
    :func:`~gpytorch_baker.initialize_from_data` sets both. Wrap the kernel in a ``ScaleKernel`` to learn its variance,
    train as usual, and predict with :func:`~gpytorch_baker.predict`.

    :param num_dims: The number of (active) input columns.
    :param num_pairs: :math:`M`.
    :param options: Those of :class:`~gpytorch_baker.bridge.Bridge`, and ``Kernel``'s ``batch_shape``, ``active_dims``,
        ``lengthscale_prior``, ``lengthscale_constraint`` and ``ard_num_dims`` (None for one shared lengthscale).

    >>> kernel, x = BaKerKernel(3, num_pairs=16), torch.randn(100, 3)
    >>> features = kernel.features(x)
    >>> features.shape
    torch.Size([100, 32])
    >>> torch.allclose(kernel(x).to_dense(), features @ features.mT)
    True
    """

    def __init__(self, num_dims: int, *, num_pairs: int = 128, **options: Any) -> None:
        super().__init__(num_dims, **take_kernel_keywords(options))
        self.num_pairs = check_count("num_pairs", num_pairs)
        self.bridge = Bridge((self.num_pairs, self.num_dims), batch_shape=self.batch_shape, **options)

    @property
    def is_stationary(self) -> bool:
        return self.bridge.stationary

    @property
    def copula(self) -> Copula:
        """The learned copulas, one per pair and input column: batch shape ``batch_shape x M x num_dims``."""
        return self.bridge.copula

    def sample_frequencies(self, num_samples: int) -> tuple[Tensor, Tensor]:
        r"""Samples of :math:`\omega` and :math:`\omega'`, in radians per unit of the inputs.

        Each has shape ``num_samples x batch_shape x M x num_dims``. The current draw stays.
        """
        with torch.no_grad():
            pairs = self.bridge.sample(check_count("num_samples", num_samples)) / self.lengthscale.unsqueeze(-3)
        return pairs[..., 0, :, :], pairs[..., -1, :, :]

    def _features(self, x: Tensor) -> Tensor:
        frequencies = self.bridge(self.lengthscale.reciprocal().unsqueeze(-3))
        angles = [x @ member.mT for member in frequencies.unbind(-3)]
        if len(angles) == 1:
            return torch.cat([angles[0].cos(), angles[0].sin()], -1) / math.sqrt(self.num_pairs)
        first, second = angles
        return torch.cat([first.cos() + second.cos(), first.sin() + second.sin()], -1) / math.sqrt(4 * self.num_pairs)
