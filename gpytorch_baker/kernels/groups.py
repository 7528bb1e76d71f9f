"""Kernels on a column that says which group, or which of several outputs, a row belongs to."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import NormalPrior
from torch import Tensor, nn

from .._utils.checks import can_read, check_count
from .feature_kernel import ExplicitKernel


class GroupKernel(Kernel):
    r"""1 where two rows have the same code, and otherwise 0: :math:`k(x, x') = [x = x']`.

    Scaled, it gives each group a random offset. Times another kernel, it gives each a function of its own. A code is
    any number, and one that training has not seen is a new group. Several ``active_dims`` must all be equal, which
    nests one grouping in another; to cross them, add a kernel for each.

    In a ``NearestNeighborGP`` and in training on blocks, some of a row's neighbours come from its own group. So the
    cost is linear in the rows, however many groups there are.

    >>> from gpytorch.kernels import RBFKernel
    >>> x = torch.tensor([[0.0, 7], [0.0, 7], [0.0, 8]])  # the time, and the subject
    >>> (GroupKernel(active_dims=[1]) * RBFKernel(active_dims=[0]))(x).to_dense().detach()
    tensor([[1., 1., 0.],
            [1., 1., 0.],
            [0., 0., 1.]])
    """

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        return ((x1 == x2).all(-1) if diag else same_codes(x1, x2)).to(x1.dtype)


def same_codes(first: Tensor, second: Tensor) -> Tensor:
    """``... x n x m``, for codes ``... x n x e`` and ``... x m x e``."""
    if first.size(-1) == 1:
        return first == second.mT
    return (first.unsqueeze(-2) == second.unsqueeze(-3)).all(-1)


class OutputKernel(ExplicitKernel):
    r"""A learned covariance between outputs, :math:`k(t, t') = (L L^T)_{t t'}`, on a column that numbers them from 0.

    Times a kernel on the other columns it is the intrinsic coregionalization model, with a row for each value that was
    observed. So the outputs may be known at different inputs. :math:`L` is lower triangular, and starts as the
    identity. A standard Normal prior on its other entries, and on the logarithm of its diagonal, keeps outputs apart
    unless the data relate them. Neighbours are found as for a :class:`GroupKernel`.

    >>> OutputKernel(3)(torch.tensor([[0.0], [2.0]])).to_dense().detach()
    tensor([[1., 0.],
            [0., 1.]])
    """

    def __init__(self, num_outputs: int, **options: Any) -> None:
        super().__init__(**options)
        count = check_count("num_outputs", num_outputs)
        self.register_parameter("raw_root", nn.Parameter(torch.zeros(*self.batch_shape, count, count)))
        self.register_prior("root_prior", NormalPrior(0.0, 1.0), _raw_root)

    @property
    def root(self) -> Tensor:
        """:math:`L`, ``batch_shape x T x T``."""
        return self.raw_root.tril(-1) + self.raw_root.diagonal(dim1=-1, dim2=-2).exp().diag_embed()

    def features(self, t: Tensor) -> Tensor:
        return one_hot_outputs(t, self.raw_root.size(-1)) @ self.root


def one_hot_outputs(t: Tensor, count: int) -> Tensor:
    """``... x n x T``, for the numbers of outputs ``... x n x 1``."""
    is_own = t[..., :1] == torch.arange(count, device=t.device)
    if t.size(-1) != 1 or (can_read(t, in_step=True) and not is_own.any(-1).all()):
        raise ValueError(
            f"The outputs must be numbered from 0 to {count - 1}, in one column. Name it with active_dims."
        )
    return is_own.to(t.dtype)


def _raw_root(kernel: Kernel) -> Tensor:
    return kernel.raw_root
