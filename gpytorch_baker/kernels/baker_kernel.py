from typing import Any

from torch import Tensor

from .feature_kernel import FeatureKernel, fourier_features
from .spectral_kernel import SpectralKernel


class BaKerKernel(FeatureKernel, SpectralKernel):
    r"""A non-stationary spectral kernel whose :math:`M` pairs of frequencies are random and learned.

    .. math::

        k(x, y) = \Phi(x)^T \Phi(y), \qquad \Phi_m(x) = \frac{\sqrt{a_m}}{2}
        [\cos \omega_m^T x + \cos \omega_m'^T x, \; \sin \omega_m^T x + \sin \omega_m'^T x]

    This is Eq. 6 of Xue and Wu, *BaKer-Nets*, with the phase integrated out, so there are :math:`F = 2 M` features.
    The ``amplitudes`` :math:`a_m` start at the paper's :math:`1 / M`. Inputs are measured from ``center``, and the
    prior's frequencies have scale ``1 / lengthscale``; :func:`~gpytorch_baker.initialize_from_data` sets both. Wrap the
    kernel in a ``ScaleKernel`` to learn its variance, train as usual, and predict with :func:`~gpytorch_baker.predict`.

    :param num_dims: The number of (active) input columns.
    :param num_pairs: :math:`M`.
    :param learn_amplitudes: If False, the :math:`a_m` stay at :math:`1 / M`, so that all pairs stay in use. With many
        pairs and ``initial_scale=1.0`` the kernel then fits about as well as the classic one.
    :param options: Those of :class:`~gpytorch_baker.bridge.Bridge`, and ``Kernel``'s ``batch_shape``, ``active_dims``,
        ``lengthscale_prior``, ``lengthscale_constraint`` and ``ard_num_dims`` (None for one shared lengthscale).

    >>> import torch
    >>> kernel, x = BaKerKernel(3, num_pairs=16), torch.randn(100, 3)
    >>> features = kernel.features(x)
    >>> features.shape
    torch.Size([100, 32])
    >>> torch.allclose(kernel(x).to_dense(), features @ features.mT)
    True
    """

    def __init__(self, num_dims: int, *, num_pairs: int = 128, learn_amplitudes: bool = True, **options: Any) -> None:
        super().__init__(num_dims, num_pairs, **options)
        if not learn_amplitudes:
            self.raw_amplitudes.requires_grad_(False)

    def _features(self, x: Tensor) -> Tensor:
        location, scale = self._prior()
        weights = (0.5 * self.raw_amplitudes.log_softmax(-1)).exp()
        return fourier_features(x, location + self.bridge(scale), weights.unsqueeze(-2))

    def _variances(self, x: Tensor) -> Tensor:
        frequencies = self.bridge(self._prior()[1])
        beats = (x @ (frequencies[..., 0, :, :] - frequencies[..., -1, :, :]).mT).cos()
        return (1 + beats @ self.amplitudes.unsqueeze(-1)).squeeze(-1).clamp_min(0) / 2
