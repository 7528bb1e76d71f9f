from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints


class Copula(Distribution):
    r"""A distribution of :math:`(u, v)` on :math:`[0, 1]^2` with uniform marginals.

    Samples have shape ``sample_shape x batch_shape x 2``. A bridge learns a copula through :meth:`from_raw`, draws
    from it through :meth:`couple`, and pays :meth:`mutual_information` for it.
    """

    support = constraints.independent(constraints.unit_interval, 1)
    has_rsample = True

    def __init__(self, parameter: Tensor, validate_args: bool | None = None) -> None:
        self._like = parameter
        super().__init__(parameter.shape, torch.Size([2]), validate_args=validate_args)

    @classmethod
    def from_raw(cls, raw: Tensor) -> "Copula":
        """The member of the family for an unconstrained parameter; zero is at or near independence."""
        raise NotImplementedError

    def to_raw(self) -> Tensor:
        """The inverse of :meth:`from_raw`."""
        raise NotImplementedError

    def couple(self, first: Tensor, noise: Tensor) -> Tensor:
        r"""Turn independent standard Normal ``noise`` into :math:`\Phi^{-1}(v)`, given :math:`\Phi^{-1}(u)`."""
        raise NotImplementedError

    def mutual_information(self) -> Tensor:
        r""":math:`I(c) = E_c[\log c]`, the KL divergence from independence. Shape: ``batch_shape``."""
        raise NotImplementedError

    def kendall_tau(self) -> Tensor:
        r"""Kendall's rank correlation, :math:`4 E_c[C] - 1`. Shape: ``batch_shape``."""
        raise NotImplementedError

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        first, noise = torch.randn(shape, dtype=self._like.dtype, device=self._like.device).unbind(-1)
        return inside_unit_interval(torch.special.ndtr(torch.stack([first, self.couple(first, noise)], -1)))


def inside_unit_interval(u: Tensor) -> Tensor:
    """Move 0 and 1 to their nearest neighbours, where logarithms and quantiles are finite."""
    info = torch.finfo(u.dtype)
    return u.clamp(info.tiny, 1 - info.eps / 2)
