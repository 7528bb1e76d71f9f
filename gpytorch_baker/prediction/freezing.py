"""``freeze`` and ``predict``."""

from collections.abc import Iterable
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood, LikelihoodList
from gpytorch.models import GP
from gpytorch.models.deep_gps import DeepGP
from torch import Tensor, nn

from .. import settings
from .._utils.host import BatchNorm, GaussianLikelihoodBase
from .._utils.precision import full_precision
from .._utils.protocols import ChoosesDraws, HasExtractor, RunsAllDraws, declares
from .._utils.rows import Inputs
from ..bridge import bridges
from ..draws import DrawSet, count_draws, held_copy, random_modules
from ..posteriors import Posterior, posterior_of
from ..posteriors.choice import complete_strategies
from ..posteriors.deep import with_hidden_noise
from ..posteriors.recomputed import posteriors_within
from .frozen import Frozen, FrozenAtOnce, FrozenDeepKernel, FrozenDense
from .prediction import Prediction

MAX_BYTES_FOR_ONE_USE = 2**28


def freeze(
    model: nn.Module,
    likelihood: Likelihood | None = None,
    *,
    num_draws: int | None = None,
    seed: int = 0,
    stratified: bool = False,
) -> Frozen:
    """Copy ``model`` under ``num_draws`` fixed draws, and factorize each once. The model itself is not touched.

    :param model: An ``ExactGP``, an ``ApproximateGP``, an ``IndependentModelList`` of them, a ``DeepGP``, or any module
        that returns a tensor or a ``MultivariateNormal``.
    :param likelihood: Default: the model's own ``likelihood``, if it has one.
    :param num_draws: Default: all stored sets of batch-norm statistics; else 32; and 1 if nothing is random. A
        ``FieldGP`` has its own default.
    :param seed: The same seed gives the same frequencies. Batch-norm statistics are taken in their stored order.
    :param stratified: Draw the frequencies as a Latin hypercube, and not independently. That lowers the Monte-Carlo
        error of the mixture, but fewer draws are then no subset of more.

    >>> from gpytorch_baker.nn import BatchNormExtractor, collect_statistics
    >>> model = BatchNormExtractor.mlp(3, num_features=1)
    >>> collect_statistics(model, torch.randn(200, 3))
    >>> x = torch.randn(5, 3, requires_grad=True)
    >>> mean, variance = freeze(model)(x)
    >>> torch.autograd.grad(variance.sum(), x)[0].shape
    torch.Size([5, 3])
    """
    return _freeze(model, likelihood, num_draws, seed, settings.max_frozen_bytes.value(), stratified)


def _freeze(
    model: nn.Module, likelihood: Any, num_draws: int | None, seed: int, max_bytes: float, stratified: bool = False
) -> Frozen:
    random_modules(model)  # raises unless it is a module
    if likelihood is not None and not isinstance(likelihood, Likelihood):
        raise TypeError(f"likelihood must be a GPyTorch likelihood, but got {type(likelihood).__name__}.")
    if likelihood is None and isinstance(own := getattr(model, "likelihood", None), Likelihood):
        likelihood = own
    model = with_hidden_noise(model) if isinstance(model, DeepGP) else model
    both: Any = nn.ModuleList([model, likelihood])  # type: ignore[list-item]
    planned = model.default_draws() if num_draws is None and declares(model, ChoosesDraws) else None
    num_draws = count_draws(both, num_draws if planned is None else max(planned, 1))
    _check_supported(model, likelihood)
    with torch.inference_mode(False), torch.no_grad(), full_precision():
        model, likelihood = both = held_copy(both)
        for bridge in bridges(both) if planned == 0 else ():
            bridge.collapse()
        complete_strategies(model)
        copies = DrawSet(both, num_draws, seed, stratified or planned is not None).copies()
        if likelihood is not None and random_modules(likelihood):
            copies = iter(pairs := list(copies))
            likelihood = nn.ModuleList(pair[1] for pair in pairs)
        models, num_random = (pair[0] for pair in copies), len(random_modules(model))
        if not num_random:
            return _frozen([posterior_of(model)] * num_draws, likelihood)
        if declares(model, RunsAllDraws):
            return FrozenAtOnce(map(posterior_of, models), likelihood)
        if not (declares(model, HasExtractor) and model.can_drop_extractor()):
            return _frozen(list(posteriors_within(max_bytes, models, num_draws)), likelihood)
        heads = map(_head_of, models)
        if num_random == 1 and not model.head_depends_on_extractor():
            return FrozenDeepKernel(model, [posterior_of(next(heads))] * num_draws, likelihood)  # type: ignore[arg-type]
        return FrozenDeepKernel(model, posteriors_within(max_bytes, heads, num_draws), likelihood)  # type: ignore[arg-type]


def _frozen(posteriors: list[Posterior], likelihood: nn.Module | None) -> Frozen:
    return (FrozenDense if FrozenDense.serves(posteriors[0]) else Frozen)(posteriors, likelihood)


def _head_of(replica: Any) -> nn.Module:
    replica.drop_extractor()
    return replica


def _check_supported(model: nn.Module, likelihood: nn.Module | None) -> None:
    parts = nn.ModuleList([model, likelihood]).modules()  # type: ignore[list-item]
    for part in (part for part in parts if isinstance(part, Likelihood) and random_modules(part)):
        if any(isinstance(module, GP) and random_modules(module) for module in part.modules()):
            raise ValueError(
                "GPyTorch never redraws a noise model. Use a HeteroskedasticLikelihood, or give that model a "
                "deterministic kernel: ExpectedBaKerKernel."
            )
        if not isinstance(part, (GaussianLikelihoodBase, LikelihoodList)):
            raise TypeError(f"Only Gaussian noise can be random. Move the random parts of this {type(part).__name__}.")
    if isinstance(model, Frozen):
        raise TypeError("The model is frozen already. Call its predict method.")
    for module in model.modules():
        has_transforms = any(
            getattr(module, name, None) is not None for name in ("input_transform", "outcome_transform")
        )
        if has_transforms and hasattr(module, "transform_inputs"):
            raise ValueError(
                "The model has BoTorch transforms, which this function would skip. Build it with no input_transform "
                "and outcome_transform=None, or use its own posterior method; BaKerGP's is the mixture over draws."
            )
        if isinstance(module, DeepGP) and module is not model:
            raise TypeError(
                "A DeepGP samples its own hidden layers, so it cannot be part of another model. Pass it itself."
            )
        if getattr(module, "grid_is_dynamic", False):
            raise ValueError(
                "A grid that follows the inputs makes one prediction depend on the others. Pass grid_bounds=."
            )
    for layer in set(model.modules()) - set(nn.ModuleList(random_modules(model)).modules()):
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
        but for what a ``FixedNoiseGaussianLikelihood`` or a ``HeteroskedasticLikelihood`` has learned in addition.

    >>> from gpytorch.likelihoods import BernoulliLikelihood
    >>> from gpytorch_baker.models import DKLBN
    >>> from gpytorch_baker.nn import BatchNormExtractor, collect_statistics
    >>> model = DKLBN(BatchNormExtractor.mlp(3, num_draws=4), num_inducing=8)
    >>> collect_statistics(model, torch.randn(200, 3))
    >>> predict(model, torch.randn(5, 3), BernoulliLikelihood()).draw_probs.shape
    torch.Size([4, 5, 2])
    """
    frozen = _freeze(model, likelihood, num_draws, seed, min(MAX_BYTES_FOR_ONE_USE, settings.max_frozen_bytes.value()))
    return frozen.predict(x, batch_size=batch_size, noise=noise)
