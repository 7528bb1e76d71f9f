"""K draws, held fixed."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ExactGP
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._checks import check_count
from .._data import Inputs, as_inputs, batch_inputs, row_dim, seeded
from .._host import BatchNorm, replicate
from ..draws import new_seed, random_modules
from ..nn import BatchNormExtractor
from .observations import observations_of
from .posteriors import Moments, Posterior, posterior_of
from .prediction import Prediction

DEFAULT_NUM_DRAWS = 32
DEFAULT_BATCH_SIZE = 512


class Frozen(nn.Module):
    """A snapshot of a model under K fixed draws, with their factorizations. :func:`freeze` makes these.

    Later changes to the model do not reach it, and it stays in eval mode.
    """

    def __init__(self, posteriors: Iterable[Posterior], likelihood: nn.Module | None) -> None:
        super().__init__()
        self.posteriors = nn.ModuleList(posteriors)
        self.likelihood = likelihood
        self.training = False

    @property
    def num_draws(self) -> int:
        return len(self.posteriors)

    @property
    def _model(self) -> Any:
        return self.posteriors[0].model

    def train(self, mode: bool = True) -> "Frozen":
        return self

    def forward(self, *x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the latent mixture, differentiable in ``x``."""
        prediction = Prediction(observations_of(None, self._moments(as_inputs(self._model, x, "x")), None, None))
        return prediction.mean, prediction.variance

    def predict(
        self, x: Inputs | Iterable[Any], *, batch_size: int | None = None, noise: Tensor | float | None = None
    ) -> Prediction:
        """The mixture at ``x``, without gradients. See :func:`predict`."""
        size = DEFAULT_BATCH_SIZE if batch_size is None else check_count("batch_size", batch_size)
        with torch.no_grad(), seeded(0):
            inputs = None if isinstance(x, DataLoader) else as_inputs(self._model, x, "x")  # type: ignore[arg-type]
            batches = self._loaded(x) if inputs is None else [inputs]
            pieces = [self._moments(chunk) for batch in batches for chunk in self._chunks(batch, size)]
            if not pieces:
                raise ValueError("The DataLoader gave no batch. Pass one over the test inputs.")
            latent = _combine(pieces, torch.cat)
            return Prediction(observations_of(self.likelihood, latent, inputs and list(inputs), noise))  # type: ignore[arg-type]

    def _loaded(self, loader: Iterable[Any]) -> Iterator[tuple[Tensor, ...]]:
        device = next(self.parameters(), torch.zeros(())).device
        return (as_inputs(self._model, batch_inputs(batch).to(device), "A DataLoader's batch") for batch in loader)

    def _chunks(self, inputs: tuple[Tensor, ...], size: int) -> Iterator[tuple[Tensor, ...]]:
        dim = row_dim(self._model, inputs[0])
        return zip(*(x.split(size, dim) for x in inputs), strict=True)

    def _moments(self, inputs: tuple[Tensor, ...]) -> Moments:
        """The moments under every draw, ``K x ... x n x T``."""
        dim = row_dim(self._model, inputs[0])
        num_rows = inputs[0].size(dim)
        if num_rows == 0:  # GPyTorch cannot take no rows, so let one stand in
            stand_in = tuple(x.new_zeros(*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x in inputs)
            return _combine([self._moments(stand_in)], lambda parts, dim: parts[0].narrow(dim, 0, 0))
        results = {posterior: posterior(*inputs) for posterior in self.posteriors.children()}  # each distinct one
        moments = _combine([results[posterior] for posterior in self.posteriors], lambda parts, _: torch.stack(parts))
        if moments.mean.size(-2) != num_rows:
            raise ValueError(
                f"The model gave {moments.mean.size(-2)} outputs for the {num_rows} rows of an input of shape "
                f"{tuple(inputs[0].shape)}. A GP takes ... x n x d (so flatten images), and a network takes n first."
            )
        if not (moments.mean.isfinite().all() and moments.variance.isfinite().all()):
            raise ValueError("The model gives NaN or infinite values. Train it again with a lower learning rate.")
        return moments


def _combine(pieces: list[Moments], join: Any) -> Moments:
    """Apply ``join(tensors, the dimension of the rows)`` to each field."""
    means, variances, covariances = zip(*pieces, strict=True)
    return Moments(join(means, -2), join(variances, -2), None if covariances[0] is None else join(covariances, -3))


def freeze(
    model: nn.Module, likelihood: Likelihood | None = None, *, num_draws: int | None = None, seed: int = 0
) -> Frozen:
    """Copy ``model`` under ``num_draws`` fixed draws, and factorize each once. The model itself is not touched.

    :param model: An ``ExactGP``, an ``ApproximateGP``, or any module that returns a tensor or a ``MultivariateNormal``.
    :param likelihood: Default: the model's own ``likelihood``, if it has one.
    :param num_draws: Default: all stored sets of batch-norm statistics; else 32; and 1 if nothing is random.
    :param seed: The same seed gives the same frequencies. Batch-norm statistics are taken in their stored order.

    >>> from gpytorch_baker.nn import collect_statistics
    >>> model = BatchNormExtractor.mlp(3, num_features=1)
    >>> collect_statistics(model, torch.randn(200, 3))
    >>> x = torch.randn(5, 3, requires_grad=True)
    >>> mean, variance = freeze(model)(x)
    >>> torch.autograd.grad(variance.sum(), x)[0].shape
    torch.Size([5, 3])
    """
    num_draws = _count_draws(model, num_draws)
    if likelihood is not None and not isinstance(likelihood, Likelihood):
        raise TypeError(f"likelihood must be a GPyTorch likelihood, but got {type(likelihood).__name__}.")
    _check_supported(model)
    generator = torch.Generator("cpu").manual_seed(check_count("seed", seed, minimum=0))

    with torch.inference_mode(False), torch.no_grad(), seeded(seed):
        snapshot = replicate(nn.ModuleList([model, likelihood]))  # type: ignore[list-item]
        model, likelihood = snapshot.requires_grad_(False)
        for module in random_modules(model):
            module.hold()
        snapshot.eval()
        if likelihood is None and isinstance(getattr(model, "likelihood", None), Likelihood):
            likelihood = model.likelihood
        if not random_modules(model):
            return Frozen([posterior_of(model)] * num_draws, likelihood)
        posteriors = []
        for index in range(num_draws):
            replica = replicate(model, share_tensors=True)
            for module in random_modules(replica):
                module.redraw(new_seed(generator), index)
            posteriors.append(posterior_of(replica))
        return Frozen(posteriors, likelihood)


def _count_draws(model: nn.Module, num_draws: int | None) -> int:
    modules = random_modules(model)
    stored = min((module.max_draws for module in modules if module.max_draws is not None), default=None)
    if num_draws is None:
        return stored or (DEFAULT_NUM_DRAWS if modules else 1)
    if stored is not None and check_count("num_draws", num_draws) > stored:
        raise ValueError(
            f"num_draws is {num_draws}, but the model stores {stored} sets of batch-norm statistics. "
            f"Ask for fewer, or build the extractor with num_draws={num_draws}."
        )
    return check_count("num_draws", num_draws)


def _check_supported(model: nn.Module) -> None:
    if isinstance(model, Frozen):
        raise TypeError("The model is frozen already. Call its predict method.")
    if isinstance(model, ExactGP) and any(hasattr(model, name) for name in ("input_transform", "outcome_transform")):
        raise ValueError(
            "The model has BoTorch transforms, which this function would skip. Build it with outcome_transform=None "
            "and no input_transform, or use its own posterior method."
        )
    extractors = nn.ModuleList(module for module in model.modules() if isinstance(module, BatchNormExtractor))
    for layer in set(model.modules()) - set(extractors.modules()):
        if isinstance(layer, BatchNorm) and layer.running_mean is None:
            raise ValueError(
                "A batch-norm layer has track_running_stats=False, so each prediction would depend on the other test "
                "points. Wrap its network in a BatchNormExtractor."
            )


def predict(
    model: nn.Module,
    x: Inputs | Iterable[Any],
    likelihood: Likelihood | None = None,
    *,
    num_draws: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    noise: Tensor | float | None = None,
) -> Prediction:
    r"""The predictive mixture :math:`\frac{1}{K} \sum_k p(f \mid x, \text{draw } k)`, for any model, in either mode.

    This is ``freeze(model, ...).predict(x, ...)``; call :func:`freeze` yourself to predict more than once.

    :param x: The test inputs, a tuple of them for a model that takes several, or a ``DataLoader``.
    :param batch_size: How many rows go through the model at once (default 512). It does not change the result.
    :param noise: The known noise variance at the test points, a number or one per point. It replaces the likelihood's,
        but for the part that a ``FixedNoiseGaussianLikelihood`` has learned in addition.

    >>> from gpytorch.likelihoods import BernoulliLikelihood
    >>> from gpytorch_baker.models import DKLBN
    >>> from gpytorch_baker.nn import collect_statistics
    >>> model = DKLBN(BatchNormExtractor.mlp(3, num_draws=4), num_inducing=8)
    >>> collect_statistics(model, torch.randn(200, 3))
    >>> predict(model, torch.randn(5, 3), BernoulliLikelihood()).draw_probs.shape
    torch.Size([4, 5, 2])
    """
    return freeze(model, likelihood, num_draws=num_draws, seed=seed).predict(x, batch_size=batch_size, noise=noise)
