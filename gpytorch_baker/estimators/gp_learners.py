"""The streaming and the variational route of a GP."""

from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood
from gpytorch.means import ConstantMean, Mean
from gpytorch.models import ApproximateGP, ExactGP
from gpytorch.optim import NGD
from gpytorch.variational import NaturalVariationalDistribution
from torch import Tensor
from torch.optim import Optimizer

from .._utils.chunks import Chunk
from ..likelihoods.gaussian import fixed_noise, power_term
from ..mlls import StreamingMarginalLogLikelihood
from ..models import LowRankGP
from ..variational import CopulaIndependentMultitaskVariationalStrategy, CopulaVariationalStrategy
from .learner import Learner, VariationalLearner
from .likelihoods import batch_of, likelihood_for
from .rows import Rows

NATURAL_STEP = 0.3


class DenseGP(ExactGP):
    """The exact GP that formats 1 and 2 store. Several targets are its batch."""

    def forward(self, x: Tensor) -> MultivariateNormal:
        mean = self.mean_module(x)
        if self.train_targets.dim() > 1:
            mean = mean.expand(len(self.train_targets), -1)
        return MultivariateNormal(mean, self.covar_module(x))

    def as_rows(self, x: Tensor) -> Tensor:
        return x

    def __call__(self, x: Tensor, **kwargs: Any) -> MultivariateNormal:
        if not self.training and x.dim() == 2:  # GPyTorch cannot predict a batch from a kernel that it shares
            x = x.expand(*self.train_targets.shape[:-1], -1, -1)
        return super().__call__(x, **kwargs)


class SparseGP(ApproximateGP):
    """A variational GP whose outputs share their inducing points."""

    def __init__(self, points: Tensor, num_outputs: int, kernel: Kernel, mean: Mean) -> None:
        distribution = NaturalVariationalDistribution(len(points), batch_shape=batch_of(num_outputs))
        strategy = CopulaVariationalStrategy(self, points, distribution, jitter_val=1e-6)
        if num_outputs > 1:
            strategy = CopulaIndependentMultitaskVariationalStrategy(strategy, num_outputs)
        super().__init__(strategy)
        self.mean_module, self.covar_module = mean, kernel

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class _ScaledNoiseGP(LowRankGP):
    """Its fixed noise is multiplied by that of a second likelihood, which is learned."""

    factor: GaussianLikelihood

    def terms(self, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
        features, residual, noise = super().terms(chunk)
        return features, residual, noise * self.factor.noise


class Streaming(Learner):
    """The exact marginal likelihood of a feature kernel, over all rows in each step."""

    route = "streaming"
    batch_size = 2**62
    period = 10
    max_final_steps = 20
    num_draws = 16

    def __init__(self, rows: Rows, kernel: Kernel, mean: Mean | None) -> None:
        likelihood = likelihood_for(rows, 0.1 if rows.noise is None else 1.0)[0].requires_grad_(rows.noise is None)
        super().__init__(_ScaledNoiseGP(rows.x, rows.y[:, 0], GaussianLikelihood(), kernel, mean=mean), likelihood)
        self.model.factor = likelihood
        self.begin_stage(rows)

    def begin_stage(self, rows: Rows, is_final: bool = False) -> None:
        rows = rows.to(self.device)
        self.model.set_train_data(rows.x, rows.y[:, 0], strict=False)
        self.model.likelihood = fixed_noise((1 if rows.noise is None else rows.noise[:, 0]) / rows.weight)

    def objective(self, batch: Rows, num_rows: int) -> Tensor:
        value = StreamingMarginalLogLikelihood(self.model.likelihood, self.model)()
        return value + power_term(self.noise, batch.weight).sum() / num_rows

    def condition(self, rows: Rows) -> None:
        self.begin_stage(rows)
        noise = fixed_noise(self.model.likelihood.noise * self.noise)
        old = self.model
        self.model = LowRankGP(old.train_inputs[0], old.train_targets, noise, old.covar_module, mean=old.mean_module)


class Variational(VariationalLearner):
    """The ELBO on minibatches. q(u) takes natural-gradient steps, so that it keeps up with the kernel."""

    num_draws = 16

    def __init__(self, rows: Rows, kernel: Kernel, mean: Mean | None, num_inducing: int) -> None:
        likelihood = BernoulliLikelihood() if rows.num_classes else rows.likelihood or likelihood_for(rows, 0.1)[0]
        count, self.is_one_against_rest = rows.num_outputs, rows.num_classes > 2
        mean = ConstantMean(batch_shape=batch_of(count)) if mean is None else mean
        size = min(num_inducing, int(rows.group.max()) + 1)
        super().__init__(SparseGP(rows.x[:size].clone(), count, kernel, mean), likelihood)
        if rows.num_classes <= 2:  # more have no likelihood in GPyTorch
            self.model.likelihood = likelihood

    def optimizers(self, num_data: float) -> list[Optimizer]:
        named = dict(self.model.named_parameters())
        points = [named.pop(name) for name in list(named) if name.endswith("inducing_points")]
        natural = [named.pop(name) for name in list(named) if "natural_" in name]
        groups = [{"params": named.values()}, {"params": points, "lr": 0.1 * self.learning_rate}]
        return [
            torch.optim.Adam(groups, self.learning_rate, betas=(0.8, 0.95)),  # type: ignore[arg-type]
            NGD(natural, num_data, NATURAL_STEP),
        ]
