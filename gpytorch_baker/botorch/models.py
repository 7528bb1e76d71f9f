"""The two surrogates."""

from typing import Any

import torch
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from botorch.utils.types import DEFAULT
from gpytorch.constraints import GreaterThan
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from gpytorch.means import Mean
from gpytorch.priors import LogNormalPrior, NormalPrior
from torch import Tensor, nn

from .._utils.checks import check_count
from ..draws import count_draws, random_modules, stored_draws
from ..initialization import initialize_from_data
from ..kernels import ModulatedBaKerKernel, WarpedBaKerKernel
from ..kernels.bridged_kernel import BridgedKernel
from ..likelihoods import HeteroskedasticLikelihood
from ..models.dklbn import check_extractor
from ..nn import BatchNormExtractor, collect_statistics
from ..posteriors.batched import batched_bridges
from .mixture import MixtureGP

NUM_DRAWS = 16
MAX_BATCH_SIZE = 64
WIDTH = 32
NUM_PAIRS = 8
DEFAULT_FIT = {"step_limit": 30, "lr": 0.25}  # enough for the few parameters of the default kernel


class BaKerGP(MixtureGP):
    r"""A ``SingleTaskGP`` with a BaKer kernel, whose posterior is the mixture over :math:`K` draws of the frequencies.

    .. math:: p(f \mid D) = \frac{1}{K} \sum_k p(f \mid D, \omega_k), \qquad \omega_k \sim q

    Fit it with ``fit_gpytorch_mll``, which for the default kernel takes 30 steps of Adam at 0.25. Acquisition functions
    average over the draws, which stay fixed until the model is trained again or given to
    :func:`~gpytorch_baker.redraw`. The other arguments are those of ``SingleTaskGP``.

    :param likelihood: Default: BoTorch's. With the default kernel its prior on the noise is wider, down to 1e-6.
    :param covar_module: Default: a :class:`~gpytorch_baker.kernels.WarpedBaKerKernel` around a Matern-5/2 kernel with
        BoTorch's lengthscale prior, and a Normal prior that holds the warp near the identity. Your own needs the
        ``batch_shape`` of the data, followed by the number of outputs if there are several. Unless
        :func:`~gpytorch_baker.initialize_from_data` has seen it, it is started from the transformed data.
    :param num_draws: :math:`K`, unless a random module in the model stores fewer draws.
    :param heteroskedastic: Learn a noise that differs from place to place, with a
        :class:`~gpytorch_baker.likelihoods.HeteroskedasticLikelihood`. It excludes ``likelihood`` and ``train_Yvar``.
    :param amplitude: Wrap the kernel in a :class:`~gpytorch_baker.kernels.ModulatedBaKerKernel`, so that its variance
        differs from place to place.

    >>> X = torch.rand(10, 2, dtype=torch.float64)
    >>> posterior = BaKerGP(X, X.sum(-1, keepdim=True)).posterior(X[:3])
    >>> posterior.mean.shape, posterior.mixture_mean.shape
    (torch.Size([16, 3, 1]), torch.Size([3, 1]))
    """

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None = None,
        likelihood: Likelihood | None = None,
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
        outcome_transform: OutcomeTransform | None = DEFAULT,  # type: ignore[assignment]
        input_transform: InputTransform | None = None,
        *,
        num_draws: int = NUM_DRAWS,
        heteroskedastic: bool = False,
        amplitude: bool = False,
    ) -> None:
        if heteroskedastic and not (likelihood is None and train_Yvar is None):
            raise ValueError("heteroskedastic=True learns the noise. Leave it out, or else likelihood and train_Yvar.")
        super().__init__(
            train_X, train_Y, train_Yvar, likelihood, covar_module, mean_module, outcome_transform, input_transform
        )
        self.num_draws = min(check_count("num_draws", num_draws), stored_draws(self) or num_draws)
        with torch.no_grad():
            x = self.transform_inputs(self.train_inputs[0])
        if covar_module is None:
            self.covar_module, self.fit_defaults = _warped_matern(x, self._aug_batch_shape), dict(DEFAULT_FIT)
            if likelihood is None and train_Yvar is None:
                self.likelihood = _gaussian(self._aug_batch_shape).to(x)
        if heteroskedastic:
            self.likelihood = _noise_field(x, self._aug_batch_shape, self.likelihood)
        _check_draws(self, self._aug_batch_shape)
        if covar_module is not None:
            _initialize_own_kernel(covar_module, x, self.train_targets)
        if amplitude:
            self.covar_module = _modulated(self.covar_module, x, self._aug_batch_shape)


class DKLBNGP(MixtureGP):
    r"""A ``SingleTaskGP`` on the features of a batch-normalized network: the mixture over draws of its statistics.

    .. math:: k_B(x, x') = k_0(h_B(x), h_B(x'))

    ``fit_gpytorch_mll`` trains on all rows at once. On going into eval mode the model collects the statistics of
    ``extractor.num_draws`` minibatches :math:`B` by itself. Several outputs share the network, and there can be no
    batch of data sets. The other arguments are those of ``SingleTaskGP``.

    :param covar_module: :math:`k_0`, on the features, which ``mean_module`` reads too. Default: a Matern-5/2 kernel
        with BoTorch's lengthscale prior.
    :param extractor: :math:`h`, on the transformed inputs. Default: two layers of 32 SiLU units, 32 features, 16 draws.
    :param batch_size: The size of a minibatch. Default: half of the rows, and at most 64.

    >>> X = torch.rand(10, 2, dtype=torch.float64)
    >>> DKLBNGP(X, X.sum(-1, keepdim=True)).posterior(X[:3]).mean.shape
    torch.Size([16, 3, 1])
    """

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None = None,
        likelihood: Likelihood | None = None,
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
        outcome_transform: OutcomeTransform | None = DEFAULT,  # type: ignore[assignment]
        input_transform: InputTransform | None = None,
        *,
        extractor: BatchNormExtractor | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(
            train_X, train_Y, train_Yvar, likelihood, covar_module, mean_module, outcome_transform, input_transform
        )
        if train_X.dim() != 2 or len(train_X) < 3:
            raise ValueError(
                f"train_X must be n x d with n of at least 3, but has shape {tuple(train_X.shape)}. A batch of data "
                "sets, such as cross-validation folds, would share the network: build a model for each."
            )
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size, minimum=2)
        with torch.no_grad():
            x = self.transform_inputs(train_X)
        extractor = _smooth_extractor(x.size(-1)) if extractor is None else extractor
        check_extractor(extractor)
        if extractor.input_shape is None:
            extractor.input_shape = x.shape[1:]
        self.extractor = extractor.to(x)
        self.num_draws = count_draws(self, None)
        if covar_module is None:
            self.covar_module = _matern(extractor.num_features, self._aug_batch_shape).to(x)
        _check_draws(self, self._aug_batch_shape)

    def forward(self, x: Tensor) -> MultivariateNormal:
        features = self.extractor(self.transform_inputs(x) if self.training else x)
        return MultivariateNormal(self.mean_module(features), self.covar_module(features))

    def train(self, mode: bool = True) -> Any:
        has_trained = self.training and not mode
        super().train(mode)
        if has_trained:
            rows = self.train_inputs[0].detach().unsqueeze(0).flatten(0, -3)[0]  # each output has the same
            size = self.batch_size or min(max(len(rows) // 2, 2), MAX_BATCH_SIZE)
            collect_statistics(self.extractor, rows, batch_size=size)
        return self


def _matern(num_dims: int, batch_shape: torch.Size) -> Kernel:
    return get_covar_module_with_dim_scaled_prior(num_dims, batch_shape, use_rbf_kernel=False)


def _gaussian(batch_shape: torch.Size) -> Likelihood:
    """A wider noise prior than BoTorch's LogNormal(-4, 1), which over-smooths the optimum of a noiseless objective."""
    constraint = GreaterThan(1e-6, transform=None, initial_value=3e-3)
    return GaussianLikelihood(LogNormalPrior(-4.0, 2.5), constraint, batch_shape)


def _smooth_extractor(num_dims: int) -> BatchNormExtractor:
    """A ReLU's kinks would stall the L-BFGS-B that optimizes an acquisition function."""
    layers: list[nn.Module] = []
    for fan_in in (num_dims, WIDTH):
        layers += [nn.Linear(fan_in, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.SiLU()]
    return BatchNormExtractor(nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH)), num_features=WIDTH, num_draws=NUM_DRAWS)


def _warped_matern(x: Tensor, batch_shape: torch.Size) -> Kernel:
    kernel = WarpedBaKerKernel(_matern(x.size(-1), batch_shape), x.size(-1), batch_shape=batch_shape)
    kernel.register_prior("displacement_prior", NormalPrior(0.0, 0.5), _raw_displacement, _set_raw_displacement)
    return _on_scale_of(kernel, x)


def _modulated(base: Kernel, x: Tensor, batch_shape: torch.Size) -> Kernel:
    kernel = ModulatedBaKerKernel(base, x.size(-1), batch_shape=batch_shape, num_pairs=NUM_PAIRS, random_weights=False)
    return _with_weights_prior(kernel, x)


def _noise_field(x: Tensor, batch_shape: torch.Size, default: Any) -> Likelihood:
    """The level of the noise has the prior, the bound and the start of ``default``."""
    level = default.noise_covar
    options = {"noise_prior": level.noise_prior, "noise_constraint": level.raw_noise_constraint}
    return _with_weights_prior(
        HeteroskedasticLikelihood(
            x.size(-1), batch_shape=batch_shape, num_pairs=NUM_PAIRS, random_weights=False, **options
        ),
        x,
    )


def _with_weights_prior(module: Any, x: Tensor) -> Any:
    """With a Normal prior that holds its field near zero, and on the scale of ``x``."""
    module.field.register_prior("weights_prior", NormalPrior(0.0, 1.0), _raw_displacement, _set_raw_displacement)
    return _on_scale_of(module, x)


def _on_scale_of(module: Any, x: Tensor) -> Any:
    module.to(x)
    if x.size(-2):
        module.initialize_from_inputs(x, None)
    return module


def _raw_displacement(kernel: Any) -> Tensor:
    """The closure that GPyTorch would make of the name cannot be pickled."""
    return kernel.raw_displacement


def _set_raw_displacement(kernel: Any, value: Tensor) -> None:
    kernel.initialize(raw_displacement=value)


def _initialize_own_kernel(kernel: Kernel, x: Tensor, y: Tensor) -> None:
    ours = [part for part in kernel.modules() if isinstance(part, BridgedKernel)]
    if ours and x.size(-2) and not any(part.initialized.any() for part in ours):
        initialize_from_data(kernel, x, y.unsqueeze(-1))


def _check_draws(model: Any, batch_shape: torch.Size) -> None:
    """Require that every random module is one that the mixture runs."""
    parts = nn.ModuleList([model.mean_module, model.covar_module, getattr(model, "extractor", None)])  # type: ignore[list-item]
    if set(random_modules(model)) - set(random_modules(parts)) - set(batched_bridges(model)):
        raise ValueError(
            f"{type(model).__name__} averages over the draws in its mean, kernel, noise field and extractor, but the "
            "model has other random modules. Move them there."
        )
    for bridge in batched_bridges(model):
        if bridge.batch_shape != batch_shape:
            raise ValueError(
                f"Each output and each data set needs frequencies of its own, but the kernel has batch_shape "
                f"{list(bridge.batch_shape)}. Build it with batch_shape={list(batch_shape)}."
            )
