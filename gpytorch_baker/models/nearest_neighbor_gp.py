import math
from typing import Any

import torch
from gpytorch import settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood, MultitaskGaussianLikelihood
from gpytorch.means import ConstantMean, Mean
from gpytorch.models import ExactGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._utils.checks import check_count, check_tensor, dtype_of
from .._utils.host import GaussianLikelihoodBase
from .._utils.parameters import state_fingerprint
from .._utils.precision import full_precision
from .._utils.rows import as_inputs
from .._utils.upgrades import Upgradable
from ..kernels.terms import Term, covariance_of_terms, terms_of, tiled_covariance
from ..likelihoods.gaussian import known_noise, power_term, row_noise
from ..likelihoods.sites import regression_targets
from ..linalg.dense import Conditional
from ..linalg.vecchia import UNOBSERVED, conditionals, noisy_factor
from ..nn.field import Field, check_field, sharing_field_values
from ..posteriors import DensePosterior, NeighborPosterior, Posterior
from ..posteriors.exact import require_dense_memory
from ..posteriors.neighborhoods import CHUNK_ROWS, RowPrior, Transient, distinct, gather
from .field_mean import FieldMean
from .training_neighbors import TrainingNeighbors


class NearestNeighborGP(Upgradable, ExactGP):
    r"""A GP in which each row depends on a few near rows only (Vecchia's approximation), for any number of rows.

    .. math:: p(y) \approx \prod_i p\big(y_i \mid y_{N(i)}\big)

    The rows are taken in a fixed random order. :math:`N(i)` holds the nearest earlier rows, and a few more from each of
    the random subsets of :math:`n / 8, n / 64, \dots` rows, which reach across wide gaps. "Near" is measured in the
    space where the kernel is stationary: after its warp, and in units of its lengthscales. With ``num_neighbors`` of
    :math:`n` it is the exact GP.

    Equal inputs are pooled. Terms of the kernel with finitely many features, such as a ``BaKerKernel`` or a
    ``LinearKernel``, are *global*: their weights are solved from all rows, and the neighbours explain the rest.

    Train it with :func:`~gpytorch_baker.fit`, or on :class:`~gpytorch_baker.mlls.BlockMarginalLogLikelihood`. In eval
    mode ``model(x)`` has only the variances of the points; ``freeze(model).covariance(x)`` is joint.

    :param train_x: ``n x d``
    :param train_y: ``n``. For several independent targets ``n x T`` with a ``MultitaskGaussianLikelihood``, or
        ``T x n`` with another likelihood. The kernel, the mean and that likelihood may have ``batch_shape=[T]``.
    :param likelihood: Gaussian: homoskedastic, fixed-noise, heteroskedastic, or ``GaussianSites``.
    :param mean: Default: a constant. A ``BaKerField`` is added to a constant, and gives a long-range term.
    :param num_neighbors: How many near rows a training row is conditioned on.
    :param num_test_neighbors: The same for a test point. Default: four times as many.
    :param weights: The power of each row's likelihood, ``n``: 2 is the row observed twice.
    :param num_inducing: The local terms' values at this many random rows are global too, which serves a kernel that
        reaches much further than the neighbours do. By default, a kernel with a global term has 128 for its terms of
        up to three dimensions.
    :param max_exact_rows: With at most this many rows it predicts as the exact GP, which has sample paths and can be
        exported. This is for targets ``n`` or ``T x n``.

    >>> from gpytorch.kernels import MaternKernel
    >>> from gpytorch.likelihoods import GaussianLikelihood
    >>> from gpytorch_baker import predict
    >>> x = torch.randn(5000, 2)
    >>> model = NearestNeighborGP(x, x[:, 0].sin(), GaussianLikelihood(), MaternKernel())
    >>> predict(model, torch.tensor([[1.5, 0.0]])).mean.round()
    tensor([1.])
    """

    weights: Tensor | None

    def __init__(
        self,
        train_x: Tensor,
        train_y: Tensor,
        likelihood: Likelihood,
        kernel: Kernel,
        *,
        mean: Mean | Field | None = None,
        num_neighbors: int = 32,
        num_test_neighbors: int | None = None,
        weights: Tensor | None = None,
        num_inducing: int | None = None,
        max_exact_rows: int = 0,
    ) -> None:
        if not isinstance(likelihood, GaussianLikelihoodBase) or getattr(likelihood, "rank", 0) > 0:
            raise TypeError(
                "likelihood must be Gaussian, with no correlation between tasks (rank=0), but got a "
                f"{type(likelihood).__name__}. Wrap another in GaussianSites, or use a variational GP."
            )
        if not isinstance(kernel, Kernel):
            raise TypeError(f"kernel must be a GPyTorch kernel, but got {type(kernel).__name__}.")
        super().__init__(check_tensor("train_x", train_x), check_tensor("train_y", train_y), likelihood)
        x = self.train_inputs[0]
        if kernel.num_outputs_per_input(x, x) != 1:
            raise ValueError("The kernel must have one output for each row. For several targets give it a batch_shape.")
        self.num_neighbors = check_count("num_neighbors", num_neighbors)
        self.num_test_neighbors = check_count(
            "num_test_neighbors", 4 * num_neighbors if num_test_neighbors is None else num_test_neighbors
        )
        self.num_inducing = None if num_inducing is None else check_count("num_inducing", num_inducing, 0)
        self.uses_all_rows, self.max_exact_rows = True, check_count("max_exact_rows", max_exact_rows, 0)
        if max_exact_rows and self.is_multitask:
            raise ValueError("max_exact_rows needs several targets as a batch: T x n, with a GaussianLikelihood.")
        if weights is not None and not (check_tensor("weights", weights) > 0).all():
            raise ValueError("weights must be positive. Leave out the rows that should have none.")
        self.register_buffer("weights", weights, persistent=False)
        self._check_rows()
        if mean is None:
            mean = ConstantMean(batch_shape=self._targets.shape[:-1]).to(kernel.device, kernel.dtype)
        elif isinstance(mean, Field):
            mean = FieldMean(check_field(mean, x.size(-1), 1, {})).to(kernel.device, dtype_of(mean))
        self.mean_module, self.covar_module = mean, kernel
        self.training_neighbors = TrainingNeighbors(kernel)
        self._cache = Transient()

    @property
    def is_multitask(self) -> bool:
        return isinstance(self.likelihood, MultitaskGaussianLikelihood)

    @property
    def is_exact(self) -> bool:
        """Whether it predicts from all rows at once."""
        return len(self.train_inputs[0]) <= self.max_exact_rows

    @property
    def _targets(self) -> Tensor:
        """With several outputs as a batch: ``batch_shape x n``."""
        return self.train_targets.mT if self.is_multitask else regression_targets(self)

    def _check_rows(self) -> None:
        x, y = self.train_inputs[0], self.train_targets
        fits = y.shape == (len(x), self.likelihood.num_tasks) if self.is_multitask else y.shape[-1:] == x.shape[:1]
        if x.dim() != 2 or not len(x) or not fits:
            raise ValueError(
                f"train_x must be n x d and train_y n, but they are {tuple(x.shape)} and {tuple(y.shape)}. Several "
                "targets are n x T with a MultitaskGaussianLikelihood of T tasks, and else T x n."
            )
        for name, values in (("weights", self.weights), ("The known noise", known_noise(self.likelihood))):
            if values is not None and values.shape[-1:] != x.shape[:1]:
                raise ValueError(f"{name} must have a value for each of the {len(x)} rows, not {tuple(values.shape)}.")

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The prior, with several outputs as a batch."""
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    @property
    def has_plain_prior(self) -> bool:
        """Whether the prior is ``mean_module`` and ``covar_module`` at the inputs, and no subclass has changed that."""
        return getattr(self.forward, "__func__", None) is _OWN_FORWARD

    def row_prior(self, x: Tensor) -> RowPrior:
        """The part of :meth:`forward` that is done for each row by itself. Call it within ``sharing_field_values``."""
        if self.has_plain_prior:
            return RowPrior(self.mean_module(x).unsqueeze(-1), terms_of(self.covar_module, x))
        mean = self.forward(x).loc.unsqueeze(-1)
        return RowPrior(mean, [Term.of(lambda rows: self.forward(rows).lazy_covariance_matrix, x)])

    def _noise(self, x: Tensor, index: Tensor) -> Tensor:
        """The noise variance of one observation at the training rows ``index``, whose inputs are ``x``."""
        known = known_noise(self.likelihood)
        return row_noise(self.likelihood, [x], index.shape, None if known is None else gather(known, index))

    @full_precision()
    def log_densities(self, index: Tensor) -> Tensor:
        """:math:`\\log p(y_i \\mid y_{N(i)})` of these ``m`` training rows: ``m x batch_shape``, in float64."""
        self._check_rows()
        inputs, targets = self.train_inputs[0], self._targets
        check_tensor("train_x", inputs[:0], dtype_of(self))  # only its dtype, since this runs in every step
        neighbors = self.training_neighbors(self.covar_module, inputs, targets.shape[:-1], index, self.num_neighbors)
        rows = torch.cat([neighbors, index.view(-1, *[1] * targets.dim()).expand(*neighbors.shape[:-1], 1)], -1)
        (used, places), y = distinct(rows.clamp_min(0)), gather(targets, rows)
        weights = inputs.new_ones(()).expand(rows.shape) if self.weights is None else self.weights[rows]
        with sharing_field_values():
            prior, noise = self.row_prior(x := inputs[used]), gather(self._noise(x, used.unsqueeze(0))[0], places)
        prior, scaled = prior.take(places), (noise / weights).double().where(rows >= 0, UNOBSERVED)
        shift, variance = conditionals(covariance_of_terms(prior.terms), scaled, residual := y - prior.mean[..., 0], 1)
        error, variance = residual[..., -1] - shift[..., 0], variance[..., 0] + scaled[..., -1]
        density = -0.5 * (error.square() / variance + (2 * math.pi * variance).log())
        return density if self.weights is None else density + power_term(noise[..., -1], weights[..., -1])

    @torch.no_grad()
    def training_noise(self) -> Tensor:
        """The variance of each row's noise under the current draw, over its weight: ``batch_shape x n``."""
        x, y = self.train_inputs[0], self._targets
        chunks = torch.arange(len(x), device=x.device).split(CHUNK_ROWS)
        noise = torch.cat([self._noise(x[rows], rows.expand(1, *y.shape[:-1], -1))[0] for rows in chunks], -1)
        return noise if self.weights is None else noise / self.weights

    @torch.no_grad()
    def build_posterior(self) -> Posterior:
        """The posterior under the current draw."""
        self._check_rows()
        x, y, noise = self.train_inputs[0], self._targets, self.training_noise()
        if not self.is_exact:
            return NeighborPosterior(self, x, y, noise)
        require_dense_memory(y.shape, x.device)
        with sharing_field_values():
            mean, terms = self.row_prior(x)
        factor = noisy_factor(tiled_covariance(terms), noise)
        white = torch.linalg.solve_triangular(factor, (y.unsqueeze(-1) - mean).double(), upper=False)
        posterior = DensePosterior(self, Conditional(factor, white, torch.ones_like(white, dtype=torch.bool)))
        posterior.num_bytes, posterior.takes_turns = factor.nbytes, not self.has_plain_prior
        return posterior

    def _clear_cache(self) -> None:
        super()._clear_cache()
        self._cache.clear()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._clear_cache()
        return super()._apply(*args, **kwargs)

    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        super().set_train_data(inputs, targets, strict)
        self._clear_cache()

    def get_fantasy_model(self, *_: Any, **__: Any) -> Any:
        raise TypeError("A NearestNeighborGP has no fantasy model. Freeze it, and use Frozen.update.")

    def __call__(self, x: Tensor) -> MultivariateNormal:
        (x,) = as_inputs(self, x, "x")
        if self.training or settings.prior_mode.on():
            output = self.forward(x)
        else:
            if self._cache.get("fingerprint") != (fingerprint := state_fingerprint(self)):
                self._cache.update(posterior=self.build_posterior(), fingerprint=fingerprint)
            mean, variance = (m.mT if self.is_multitask else m[..., 0] for m in self._cache["posterior"](x)[:2])
            joint = self._cache["posterior"].covariance(x) if self.is_exact else DiagLinearOperator(variance)
            output = MultivariateNormal(mean, joint)
        return MultitaskMultivariateNormal.from_batch_mvn(output) if self.is_multitask else output


_OWN_FORWARD = NearestNeighborGP.forward  # any other is run as it is
