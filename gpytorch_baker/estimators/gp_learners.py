"""The routes of a GP: dense, nearest-neighbour, streaming and variational."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import BernoulliLikelihood, FixedNoiseGaussianLikelihood, GaussianLikelihood, Likelihood
from gpytorch.means import ConstantMean, Mean
from gpytorch.models import ApproximateGP, ExactGP
from gpytorch.optim import NGD
from gpytorch.variational import NaturalVariationalDistribution
from torch import Tensor
from torch.optim import Optimizer

from .._utils.chunks import Chunk
from ..kernels.terms import covariance_of_terms, terms_of
from ..likelihoods.gaussian import power_term
from ..mlls import StreamingMarginalLogLikelihood
from ..models import LowRankGP, NearestNeighborGP
from ..nn.field import FieldPart, sharing_field_values
from ..variational import CopulaIndependentMultitaskVariationalStrategy, CopulaVariationalStrategy
from .dense import log_density
from .fields import FieldModel
from .learner import Learner, VariationalLearner
from .likelihoods import batch_of, likelihood_for, median_noise
from .rows import Rows

FINAL_BATCH_SIZE = 1600
NUM_NEIGHBORS = 24
SEARCH_INTERVAL = 10  # steps between two checks of whether the neighbours must be searched anew
NUM_TEST_NEIGHBORS, MAX_TEST_NEIGHBORS = 64, 192  # the first is for one column, and grows with the root of their number
NATURAL_STEP = 0.3
VARIANCE_POWER = 1 / 3


class DenseGP(ExactGP):
    """An exact GP. Several targets are its batch."""

    def __init__(self, x: Tensor, y: Tensor, likelihood: Likelihood, kernel: Kernel, mean: Mean | None) -> None:
        super().__init__(x, y.squeeze(0), likelihood)
        self.mean_module = ConstantMean(batch_shape=batch_of(len(y))) if mean is None else mean
        self.covar_module = kernel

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


class Dense(Learner):
    """The exact marginal likelihood: of random subsets of the rows at first, and of all of them at the end."""

    route = "dense"
    max_final_steps = 30
    num_draws: int | None = 8

    def begin_stage(self, rows: Rows, is_final: bool = False) -> None:
        if is_final:
            num_outputs = self.model.train_targets.shape[:-1].numel()
            self.batch_size = max(self.batch_size, int(FINAL_BATCH_SIZE / num_outputs ** (1 / 3)))


class DenseRegression(Dense):
    def __init__(self, rows: Rows, kernel: Kernel, mean: Mean | None, noise: FieldPart | None = None) -> None:
        likelihood = likelihood_for(rows, 0.1, is_batched=True, field=noise)[0]
        super().__init__(DenseGP(rows.x, rows.y.mT, likelihood, kernel, mean), likelihood)

    def model_targets(self, y: Tensor) -> Tensor:
        return y.mT.squeeze(0)

    def _noise(self, rows: Rows) -> Tensor:
        """Of one observation in each row, ``T x n``."""
        if self.noise_model is not None:
            return self.noise_model.noise_at(rows.x).view(-1, rows.size)
        return (self.noise if rows.noise is None else rows.noise).expand_as(rows.y).mT

    def log_likelihood(self, batch: Rows) -> Tensor:
        with sharing_field_values():
            mean, noise = self.model.mean_module(batch.x), self._noise(batch)
            covariance = covariance_of_terms(terms_of(self.model.covar_module, batch.x))
        density = log_density(covariance, noise / batch.weight, batch.y.mT - mean)[0]
        return density.sum() + power_term(noise, batch.weight).sum()

    def condition(self, rows: Rows) -> None:
        rows = rows.to(self.device)
        self.model.set_train_data(rows.x, self.model_targets(rows.y), strict=False)
        if rows.noise is not None or (rows.weight != 1).any():
            noise = self._noise(rows) if self.noise_model is None else median_noise(self.noise_model, rows.x)
            self.model.likelihood = fixed_noise((noise / rows.weight).squeeze(0))


def neighbor_gp(x: Tensor, y: Tensor, likelihood: Likelihood, kernel: Kernel, mean: Mean | None) -> NearestNeighborGP:
    count = min(round(NUM_TEST_NEIGHBORS * x.size(-1) ** 0.5), MAX_TEST_NEIGHBORS)
    model = NearestNeighborGP(
        x, y, likelihood, kernel, mean=mean, num_neighbors=NUM_NEIGHBORS, num_test_neighbors=count
    )
    model.training_neighbors.interval = SEARCH_INTERVAL
    return model


class OnNeighbors(Learner):
    """Vecchia's approximation on minibatches, at a cost for each step that does not grow with the number of rows."""

    route = "neighbors"
    learning_rate = 0.05
    batch_size = 128
    period = 50
    max_steps = max_final_steps = 600
    final_share = 1.0
    num_draws: int | None = None
    plans_steps = uses_medians = True

    def kl_weights(self, num_rows: int) -> Sequence[float]:
        return super().kl_weights(num_rows)[:1]

    @torch.no_grad()
    def start_lengthscale(self, rows: Rows, kernel: Kernel) -> None:
        """Give ``kernel``, a part of the model, the best of ever shorter lengthscales, down to the rows' spacing.

        The initial lengthscale comes from a subsample, in which variation finer than its spacing looks like noise.
        """
        self.begin_stage(rows)
        sample, first, values = rows.sample(2 * self.batch_size), kernel.lengthscale, []
        for halvings in range(1 + math.ceil(math.log2(rows.size) / rows.x.size(-1))):
            kernel.lengthscale = first / 2**halvings
            values.append(self.log_likelihood(sample))
        kernel.lengthscale = first / 2 ** int(torch.stack(values).argmax())


class Neighbors(OnNeighbors, DenseRegression):
    """:param is_dense: Predict with the exact GP that has the learned kernel."""

    def __init__(self, rows: Rows, parts: FieldModel, is_dense: bool) -> None:
        likelihood = likelihood_for(rows, 0.1, is_batched=True, field=parts.noise)[0]
        model = neighbor_gp(rows.x, self.model_targets(rows.y), likelihood, parts.kernel, parts.mean)
        Learner.__init__(self, model, likelihood)
        self.register_buffer("index", rows.position.clone(), persistent=False)  # of each row in the model
        if is_dense:
            self.route, self.num_draws, self.uses_medians = Dense.route, Dense.num_draws, False
        self.begin_stage(rows)

    def begin_stage(self, rows: Rows, is_final: bool = False) -> None:
        rows = rows.to(self.device)
        self.index[rows.position] = torch.arange(rows.size, device=self.device)
        self.model.set_train_data(rows.x, self.model_targets(rows.y), strict=False)
        self.model.weights = rows.weight
        if rows.noise is not None:
            self.model.likelihood = fixed_noise(self.model_targets(rows.noise))

    def log_likelihood(self, batch: Rows) -> Tensor:
        """The gradient is that of the beta-NLL (Seitzer et al., 2022): each row is weighted by a power of its variance.

        Under the plain likelihood, the rows that are predicted best would outweigh the others, whose mean would suffer.
        """
        densities, variances = self.model.conditionals(self.index[batch.position])
        counts = variances.detach() ** VARIANCE_POWER
        return (densities.detach() + (densities - densities.detach()) * counts / counts.mean(0)).sum()

    def condition(self, rows: Rows) -> None:
        self.begin_stage(rows)
        if self.route == "dense":
            old = self.model
            self.model = DenseGP(
                old.train_inputs[0], rows.y.mT.to(self.device), self.likelihood, old.covar_module, old.mean_module
            )
            super().condition(rows)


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


def fixed_noise(noise: Tensor) -> FixedNoiseGaussianLikelihood:
    likelihood = FixedNoiseGaussianLikelihood(torch.ones_like(noise))
    likelihood.noise_covar.noise = noise.detach()  # the constructor would round small values up
    return likelihood
