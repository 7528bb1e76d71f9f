import torch
from torch import Tensor

from .._utils.checks import check_tensor
from .monotone import MonotoneInputKernel
from .priors import column_units, equalize_lengthscales, matern, scale_rare_columns, scaled, warped

MAX_QUANTILE_ROWS = 4096
FIRST_LOG_FACTOR, FIRST_LOG_VARIANCE = 0.7, 1.5  # confident classes need a long lengthscale and a large variance


class ClassifierKernel(MonotoneInputKernel):
    r"""The kernel of ``BaKerGPClassifier``: a scaled Matern 5/2 on columns that are each mapped, and then warped.

    .. math:: k(x, x') = s \, k_{5/2}\big(w(u(x)), w(u(x'))\big)

    Each :math:`u_i(x_i)` rises, and is linear between eight quantiles, so a skewed column needs no transform.
    :math:`w` is the warp of a :class:`WarpedBaKerKernel`. A prior with Cauchy tails pulls the lengthscales together.

    :param train_x: ``n x d``, on any scale. It gives the quantiles, and the kernel's dtype and device.

    >>> x = torch.randn(50, 3).exp()
    >>> ClassifierKernel(x)(x).shape
    torch.Size([50, 50])
    """

    def __init__(self, train_x: Tensor) -> None:
        x = check_tensor("train_x", train_x).detach().reshape(len(train_x), -1)
        units, single = column_units(x), torch.Size()
        base = warped(scaled(matern(2.5, units, single, is_regression=False), single), units, is_regression=False)
        super().__init__(base, x[:: -(-len(x) // MAX_QUANTILE_ROWS)])
        self.to(x)

    def finish_start(self) -> None:
        equalize_lengthscales(self, FIRST_LOG_FACTOR)
        scale_rare_columns(self, self.base_kernel.center, self.base_kernel.log_units.exp())
        self.base_kernel.base_kernel.raw_outputscale.data.fill_(FIRST_LOG_VARIANCE)
