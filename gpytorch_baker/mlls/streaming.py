import math

import torch
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from .._utils.chunks import ChunkedGP
from .._utils.gradients import GradientSum
from .._utils.host import add_other_terms
from .._utils.ranks import add_across_ranks
from ..linalg.normal_equations import Solution


class StreamingMarginalLogLikelihood(ExactMarginalLogLikelihood):
    r"""The exact marginal log likelihood of a :class:`~gpytorch_baker.models.LowRankGP`, per data point, in chunks.

    .. math:: \big( \log N(y \mid m, \Phi \Phi^T + D) + \log p(\theta) - KL \big) / n

    Call it with no arguments. One pass over the rows gives the value, and a second the gradient, which ``backward``
    then only passes on (so there are no second derivatives). Under ``torch.no_grad`` the second pass is left out.

    >>> from gpytorch.likelihoods import GaussianLikelihood
    >>> from gpytorch_baker.kernels import BaKerKernel
    >>> from gpytorch_baker.models import LowRankGP
    >>> x = torch.randn(5000, 2)
    >>> model = LowRankGP(x, x[:, 0].sin(), GaussianLikelihood(), BaKerKernel(2, num_pairs=16))
    >>> (-StreamingMarginalLogLikelihood(model.likelihood, model)()).backward()
    """

    def __init__(self, likelihood: Likelihood, model: ChunkedGP) -> None:
        if not isinstance(model, ChunkedGP) or likelihood is not model.likelihood:
            raise TypeError("Pass a LowRankGP and its own likelihood: StreamingMarginalLogLikelihood(m.likelihood, m).")
        super().__init__(likelihood, model)

    def forward(self) -> Tensor:  # type: ignore[override]
        solution = self.model.solve()
        count = solution.sums.num_rows
        value = -0.5 * (solution.inv_quad + solution.logdet + count * math.log(2 * math.pi))
        if torch.is_grad_enabled():
            value = self._gradients(solution).attach(value)
        return (add_other_terms(self, value) / count).to(self.model.covar_module.dtype)

    def _gradients(self, solution: Solution) -> GradientSum:
        gradients, half = GradientSum(), solution.logdet.new_tensor(-0.5)
        square = torch.zeros_like(half)
        for chunk in self.model.chunks():
            terms = self.model.terms(chunk)
            features, residual, noise = (term.detach() for term in terms)
            square += (residual.double().square() / noise).sum()
            gradients.add(terms, solution.gradients(features, residual, noise, half, half))
        if self.model.distributed:
            shared = [parameter for parameter in self.model.parameters() if parameter in gradients.totals]
            square, *totals = add_across_ranks([square, *(gradients.totals[parameter] for parameter in shared)])
            gradients.totals.update(zip(shared, totals, strict=True))
        if not square.is_meta and not torch.isclose(square, solution.sums.square, rtol=1e-5):
            raise RuntimeError(
                "The second pass saw other rows or another mean than the first. A DataLoader must give the same rows "
                "in each epoch (no drop_last, no random transforms), and the mean must have no dropout."
            )
        return gradients
