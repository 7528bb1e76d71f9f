from collections.abc import Sequence

import torch
from gpytorch.likelihoods import Likelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from torch import Tensor

from .._utils.gradients import GradientSum
from .._utils.host import add_other_terms
from .._utils.protocols import SumsOverRows, declares

CHUNK_ROWS = 512


class VecchiaMarginalLogLikelihood(ExactMarginalLogLikelihood):
    r"""The marginal log likelihood of a :class:`~gpytorch_baker.models.NearestNeighborGP`, per data point.

    .. math:: \frac{1}{|B|} \sum_{i \in B} \log p\big(y_i \mid y_{N(i)}\big) + \frac{\log p(\theta) - KL}{n}

    Call it with the indices :math:`B` of some training rows, or with none for all of them. Random rows give an unbiased
    estimate, at a cost that does not grow with :math:`n`. There are no second derivatives.

    >>> from gpytorch.kernels import MaternKernel
    >>> from gpytorch.likelihoods import GaussianLikelihood
    >>> from gpytorch_baker.models import NearestNeighborGP
    >>> x = torch.randn(5000, 2)
    >>> model = NearestNeighborGP(x, x[:, 0].sin(), GaussianLikelihood(), MaternKernel())
    >>> (-VecchiaMarginalLogLikelihood(model.likelihood, model)(torch.randint(5000, (128,)))).backward()
    """

    def __init__(self, likelihood: Likelihood, model: ExactGP) -> None:
        if not declares(model, SumsOverRows) or likelihood is not model.likelihood:  # type: ignore[attr-defined]
            raise TypeError(
                "Pass a NearestNeighborGP and its own likelihood: VecchiaMarginalLogLikelihood(m.likelihood, m)."
            )
        super().__init__(likelihood, model)

    def forward(self, index: Tensor | Sequence[int] | None = None, *extra: object) -> Tensor:  # type: ignore[override]
        x = self.model.train_inputs[0]
        if extra:
            raise TypeError("Call it with the indices of some rows, or with none: mll(index), not mll(model(x), y).")
        index = _checked_index(torch.arange(len(x)) if index is None else torch.as_tensor(index), len(x)).to(x.device)
        is_multitask = isinstance(self.likelihood, MultitaskGaussianLikelihood)
        values, gradients = [], GradientSum()
        for rows in (chunks := index.split(CHUNK_ROWS)):
            value = self.model.log_densities(rows).sum((0, 1) if is_multitask else 0) * (len(x) / len(index))
            if len(chunks) > 1 and value.requires_grad and not value.dim():  # so that memory does not grow with n
                gradients.add([value], [torch.ones_like(value)])
                value = value.detach()
            values.append(value)
        total = add_other_terms(self, gradients.attach(torch.stack(values).sum(0)).clone())
        return (total / (self.model.train_targets.numel() if is_multitask else len(x))).to(x.dtype)


def _checked_index(index: Tensor, num_rows: int) -> Tensor:
    if index.is_floating_point() or index.dtype == torch.bool or index.dim() != 1 or not len(index):
        raise ValueError(
            f"index must be a vector of one or more row numbers, but has shape {tuple(index.shape)} and dtype "
            f"{index.dtype}. Pass torch.randint(n, (batch_size,)), or nothing for all rows."
        )
    if index.min() < 0 or index.max() >= num_rows:
        raise IndexError(f"index must lie in 0 to {num_rows - 1}, the model's rows, but reaches beyond them.")
    return index.long()
