import copy
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from .._utils.backward import reenter_in_backward
from .._utils.checks import check_count
from .._utils.gradients import GradientSum
from .._utils.host import BatchNorm, VariationalDistribution, replace_other_terms
from .._utils.rows import row_dim
from ..bridge import Bridge
from ..draws import DrawSet, RandomModule
from ..draws.sets import using_each
from ..likelihoods import HeteroskedasticLikelihood
from ..likelihoods.observations import observation_model_type


class MonteCarloObjective(nn.Module):
    r"""An objective averaged over :math:`K` draws per step (Eq. 15 of BaKer-Nets), with Eq. 16's gradient on request.

    Call it on the inputs: ``loss = -objective(x, y)``. For a bridge with ``gradient="score"`` the gradient is

    .. math:: \frac{1}{K} \sum_k (L_k - b_k) \nabla \log q(\omega_k) - \nabla KL / n,

    where :math:`L_k` is the objective under draw :math:`k`. It is Rao-Blackwellized: the KL is differentiated in closed
    form, and in a batch of models each bridge sees only its own member's objective. The control variate :math:`b_k` is
    the mean of the other draws' objectives, or for one draw the objective at the posterior's centre.

    :param objective: A GPyTorch objective, or any module with a ``model`` that is called as ``objective(model(x), y)``.
    :param num_draws: :math:`K`. The same set is used until an optimizer steps.
    :param parallel: Evaluate the draws as one batch, rather than one after another. The result is the same. The model
        must accept a leading batch dimension on its inputs.
    :param low_memory: Differentiate each draw at once and drop its graph, so that memory does not grow with :math:`K`.
        For a scalar objective and draws in turn; there are then no second derivatives.
    :param control_variates: If False, :math:`b_k = 0`.

    >>> from gpytorch_baker.kernels import BaKerKernel
    >>> class GP(gpytorch.models.ExactGP):
    ...     def forward(self, x):
    ...         return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))
    >>> x, y = torch.randn(20, 1), torch.randn(20)
    >>> model = GP(x, y, gpytorch.likelihoods.GaussianLikelihood())
    >>> model.kernel = BaKerKernel(1, gradient="score")
    >>> mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    >>> (-MonteCarloObjective(mll, num_draws=8)(x, y)).backward()
    """

    def __init__(
        self,
        objective: nn.Module,
        num_draws: int = 4,
        *,
        parallel: bool = False,
        low_memory: bool = False,
        control_variates: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(getattr(objective, "model", None), nn.Module):
            raise TypeError(f"objective must have a model, as GPyTorch's do, but got {type(objective).__name__}.")
        if parallel and any(isinstance(module, BatchNorm) for module in objective.modules()):
            raise ValueError("Batch norm would mix the statistics of parallel draws. Use parallel=False.")
        if parallel and low_memory:
            raise ValueError("low_memory=True is for draws in turn. Use parallel=False.")
        self.objective: Any = objective
        self.num_draws = check_count("num_draws", num_draws)
        self.parallel = parallel
        self.low_memory = low_memory
        self.control_variates = control_variates

    def forward(self, x: Tensor, y: Tensor, **kwargs: Any) -> Tensor:
        """The mean of ``objective(model(x), y, **kwargs)`` over the draws."""
        likelihood = getattr(self.objective, "likelihood", None)
        observation_model_type(likelihood).checked_values(likelihood, y, "y")
        draws, gradients = DrawSet(self.objective, self.num_draws), GradientSum()
        if self.parallel:
            values = self._in_parallel(draws, x, y, kwargs)
        else:
            values = torch.stack([self._in_turn(draws, k, gradients, x, y, kwargs) for k in range(self.num_draws)])
        value = gradients.attach(self._with_scores(values, draws, x, y, kwargs).mean(0))
        for module in draws.modules:
            module.mark_used(value)
        return value

    def _with_scores(self, values: Tensor, draws: DrawSet, x: Tensor, y: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """``values``, plus terms of value zero that carry the score-function gradients."""
        pairs = list(zip(draws.modules, draws.draws, strict=True))
        scores = [m.log_prob_of(noise) for m, noise in pairs if isinstance(m, Bridge) and m.gradient == "score"]
        if not scores:
            return values
        signal = values.detach()
        if self.control_variates and self.num_draws > 1:
            signal = (signal - signal.mean(0)) * self.num_draws / (self.num_draws - 1)
        elif self.control_variates:
            centre = [0 * each[0] if isinstance(module, Bridge) else each[0] for module, each in pairs]
            with torch.no_grad():
                signal = signal - self._evaluate(
                    lambda: using_each(draws.modules, centre), self.objective, x, y, kwargs
                )
        for score in scores:
            if score.shape != values.shape:  # every member of this bridge may reach every value
                score = score.reshape(self.num_draws, -1).sum(-1).view(-1, *[1] * (values.dim() - 1))
            values = values + signal * (score - score.detach())
        return values

    def _evaluate(
        self,
        using: Callable[[], AbstractContextManager[None]],
        objective: Any,
        x: Tensor,
        y: Tensor,
        kwargs: dict[str, Any],
    ) -> Tensor:
        with using():
            output = objective.model(x)
            if not isinstance(output, Tensor) and y.size(-1) == 1 and output.event_shape[-1] != 1:
                raise ValueError(f"y must have shape n for one output, but got {tuple(y.shape)}. Use y.squeeze(-1).")
            if isinstance(objective, gpytorch.mlls.LeaveOneOutPseudoLikelihood):
                y = y.expand_as(output.mean)  # it does not broadcast
            value = call_objective(objective, output, x, y, kwargs)
        reenter_in_backward(value, using)
        return value

    def _in_turn(
        self, draws: DrawSet, index: int, gradients: GradientSum, x: Tensor, y: Tensor, kwargs: dict[str, Any]
    ) -> Tensor:
        value = self._evaluate(lambda: draws.using(index), self.objective, x, y, kwargs)
        if not self.low_memory:
            return value
        if value.dim():
            raise ValueError("low_memory=True needs a scalar objective, and this is a batch. Leave it out.")
        gradients.add([value], [torch.full_like(value, 1 / self.num_draws)])
        return value.detach()

    def _in_parallel(self, draws: DrawSet, x: Tensor, y: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """Put the draws in front of every batch dimension, on the inputs and on the noise alike."""
        if not draws.can_batch:
            raise ValueError("A random module of this model takes one draw at a time. Use parallel=False.")
        x = x.unsqueeze(-1) if x.dim() == 1 else x
        batched = (gpytorch.kernels.Kernel, gpytorch.means.Mean, VariationalDistribution, RandomModule)
        depths = {m: len(getattr(m, "batch_shape", ())) for m in self.objective.modules() if isinstance(m, batched)}
        input_depth = row_dim(self.objective.model, x)
        depth = max([input_depth, *depths.values()])

        def padded(each: Tensor, num_batch_dims: int) -> Tensor:
            return each[(slice(None), *[None] * (depth - num_batch_dims))]

        noise = [padded(each, depths[module]) for module, each in zip(draws.modules, draws.draws, strict=True)]
        objective = copy.copy(self.objective)
        if isinstance(objective, gpytorch.mlls.ExactMarginalLogLikelihood):
            replace_other_terms(objective, functools.partial(_add_terms_to_each_draw, objective.model))
        x = padded(x.expand(self.num_draws, *x.shape), input_depth)
        with gpytorch.settings.debug(False):  # an ExactGP would not know its training inputs
            return self._evaluate(lambda: using_each(draws.modules, noise), objective, x, y, kwargs)


def call_objective(objective: Any, output: Any, x: Tensor, y: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """``objective(output, y, **kwargs)``, with the inputs too if its likelihood needs them."""
    if not isinstance(getattr(objective, "likelihood", None), HeteroskedasticLikelihood):
        return objective(output, y, **kwargs)
    if isinstance(objective, gpytorch.mlls.ExactMarginalLogLikelihood):
        return objective(output, y, x, **kwargs)
    return objective(output, y, x=x, **kwargs)


def _add_terms_to_each_draw(model: gpytorch.Module, values: Tensor, params: tuple[Any, ...]) -> Tensor:
    """The exact objectives line a prior up with the first dimensions of the result, and here the draws come first."""
    for term in model.added_loss_terms():
        values = values + term.loss(*params)
    for _, module, prior, closure, _ in model.named_priors():
        log_prior = prior.log_prob(closure(module))
        values = values + log_prior.view(*log_prior.shape[: values.dim() - 1], -1).sum(-1)
    return values
