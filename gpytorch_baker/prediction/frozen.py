"""K draws, held fixed."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ExactGP
from gpytorch.models.deep_gps import DeepGP
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._checks import check_count, check_option, check_tensor
from .._data import Inputs, as_inputs, batch_inputs, full_precision, row_dim, seeded
from .._host import BatchNorm, has_forward_hooks, is_traced, replicate
from ..draws import hold, new_seed, random_modules, stored_draws
from ..models import DKLBN, ExactDKLBN
from ..nn import BatchNormExtractor
from .exported import exported_moments, exported_observations
from .observations import INPUT_FREE_LIKELIHOODS, observations_of
from .posteriors import Moments, Posterior, WeightPosterior, posterior_of
from .prediction import Prediction
from .tracing import folding_constants, is_export

DEFAULT_NUM_DRAWS = 32
DEFAULT_BATCH_SIZE = 512
HEAD_BATCH_SIZE = 1024
LATENT = ("mean", "variance", "stddev", "conditional_variance", "draw_variance", "draw_means", "draw_variances")
OBSERVED = ("observed_variance", "probs", "draw_probs")


class Frozen(nn.Module):
    """A snapshot of a model under K fixed draws, with their factorizations. :func:`freeze` makes these.

    Later changes to the model do not reach it, and it stays in eval mode. ``torch.export.export`` and
    ``torch.onnx.export`` take it as it is, with any number of rows.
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

    def forward(self, x: Tensor, *further: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the latent mixture, differentiable in ``x`` and any further inputs."""
        return self._members(("mean", "variance"), (x, *further))

    def returning(self, *names: str) -> nn.Module:
        """A module that maps ``x`` to these members of its :class:`Prediction`, so that they can be exported.

        It returns a tensor for one name and a tuple for several, and shares this module's tensors.

        >>> from gpytorch.likelihoods import BernoulliLikelihood
        >>> classifier = freeze(nn.Linear(3, 1), BernoulliLikelihood()).returning("probs")
        >>> classifier(torch.randn(5, 3)).shape
        torch.Size([5, 2])
        """
        for name in names or [None]:
            check_option("member", name, LATENT + OBSERVED)
        return Members(self, names)

    def _members(self, names: tuple[str, ...], x: tuple[Tensor, ...]) -> Any:
        likelihood = None if set(names) <= set(LATENT) else self.likelihood
        if is_export(x[0]):
            with folding_constants(self) as real:
                return real._exported_members(names, x, likelihood and real.likelihood)
        with full_precision():
            inputs = as_inputs(self._model, x, "x")
            latent = self._moments(inputs)
            return attrgetter(*names)(Prediction(observations_of(likelihood, latent, list(inputs), None)))

    def _exported_members(self, names: tuple[str, ...], x: tuple[Tensor, ...], likelihood: nn.Module | None) -> Any:
        inputs = as_inputs(self._model, x, "x")
        dim = row_dim(self._model, inputs[0])
        latent = _check_rows(self._draw_moments(inputs), inputs[0], dim)
        prediction = Prediction(exported_observations(self._model, likelihood, latent))
        # A graph cannot raise, and a ReLU or a clamp may turn NaN into a number.
        entries = [(part if part.is_floating_point() else part.float()).isfinite().unsqueeze(-1) for part in inputs]
        is_valid = torch.cat([part.movedim(dim, 0).flatten(1) for part in entries], 1).all(1)
        results = tuple(
            getattr(prediction, name).where(
                is_valid.unsqueeze(-1) if name.endswith("probs") or latent.mean.size(-1) > 1 else is_valid, torch.nan
            )
            for name in names
        )
        return results if len(names) > 1 else results[0]

    def predict(
        self, x: Inputs | Iterable[Any], *, batch_size: int | None = None, noise: Tensor | float | None = None
    ) -> Prediction:
        """The mixture at ``x``, without gradients. See :func:`predict`."""
        size = DEFAULT_BATCH_SIZE if batch_size is None else check_count("batch_size", batch_size)
        with torch.no_grad(), full_precision(), seeded(0):
            inputs = None if isinstance(x, DataLoader) else as_inputs(self._model, x, "x")  # type: ignore[arg-type]
            batches = self._loaded(x) if inputs is None else [inputs]
            pieces = [self._moments(chunk) for batch in batches for chunk in self._chunks(batch, size)]
            if not pieces:
                raise ValueError("The DataLoader gave no batch. Pass one over the test inputs.")
            latent = _combine(pieces, torch.cat)
            return Prediction(observations_of(self.likelihood, latent, inputs and list(inputs), noise))  # type: ignore[arg-type]

    @torch.no_grad()
    @full_precision()
    def update(self, x: Inputs, y: Tensor, noise: Tensor | float | None = None) -> None:
        """Condition every draw on further rows, without reading the old ones. For exact GPs with a feature kernel.

        :param noise: The known noise variance of the new rows, as for :func:`predict`.
        """
        posteriors = list(self.posteriors.children())
        if not all(isinstance(posterior, WeightPosterior) for posterior in posteriors) or type(self) is not Frozen:
            raise TypeError(
                "Only an exact GP with a feature kernel can be updated. Use set_train_data, and freeze again."
            )
        inputs = as_inputs(self._model, x, "x")
        first = _stack([posteriors[0](*inputs)])
        observations = observations_of(self.likelihood, first, list(inputs), noise)
        observations.log_prob(check_tensor("y", y))  # raises unless the noise is known and y fits
        variances = observations.noise[..., 0, 0].expand_as(first.mean[0, ..., 0])  # type: ignore[attr-defined]
        if not (variances > 0).all():
            raise ValueError("noise must be positive. Give exact values a small one.")
        updated = [posterior.given(inputs, y, variances) for posterior in posteriors]  # type: ignore[operator]
        for posterior, weights in zip(posteriors, updated, strict=True):
            posterior.mean, posterior.root = weights

    def _loaded(self, loader: Iterable[Any]) -> Iterator[tuple[Tensor, ...]]:
        device = next(self.parameters(), torch.zeros(())).device
        return (as_inputs(self._model, batch_inputs(batch).to(device), "A DataLoader's batch") for batch in loader)

    def _chunks(self, inputs: tuple[Tensor, ...], size: int) -> Iterator[tuple[Tensor, ...]]:
        dim = row_dim(self._model, inputs[0])
        return zip(*(x.split(size, dim) for x in inputs), strict=True)

    def _moments(self, inputs: tuple[Tensor, ...]) -> Moments:
        """The moments under every draw, ``K x ... x n x T``."""
        dim = row_dim(self._model, inputs[0])
        if inputs[0].size(dim) == 0:  # GPyTorch cannot take no rows, so let one stand in
            stand_in = tuple(x.new_zeros(*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x in inputs)
            return _combine([self._moments(stand_in)], lambda parts, dim: parts[0].narrow(dim, 0, 0))
        moments = _check_rows(self._draw_moments(inputs), inputs[0], dim)
        if not (moments.mean.isfinite().all() and moments.variance.isfinite().all()):
            raise ValueError("The model gives NaN or infinite values. Train it again with a lower learning rate.")
        return moments

    def _draw_moments(self, inputs: tuple[Tensor, ...]) -> Moments:
        results = {distinct: _call(distinct, *inputs) for distinct in self.posteriors.children()}
        return _stack([results[posterior] for posterior in self.posteriors])


class FrozenDeepKernel(Frozen):
    """A DKL-BN model in two stages: the extractor under all draws at once, then ``posteriors`` on its features."""

    def __init__(self, model: nn.Module, posteriors: Iterable[Posterior], likelihood: nn.Module | None) -> None:
        super().__init__(posteriors, likelihood)
        self.model = model

    @property
    def _model(self) -> Any:
        return self.model

    def _draw_moments(self, inputs: tuple[Tensor, ...]) -> Moments:
        features = self._model.extractor.first_draws(*inputs, self.num_draws)
        head = self.posteriors[0]
        if head is not self.posteriors[-1] or isinstance(self.model, ExactGP):
            return _stack([_call(posterior, rows) for posterior, rows in zip(self.posteriors, features, strict=True)])
        rows = features.flatten(0, -2)
        chunks = [rows] if is_traced(rows) else rows.split(HEAD_BATCH_SIZE)
        moments = _combine([_call(head, chunk) for chunk in chunks], torch.cat)
        return _combine([moments], lambda parts, dim: parts[0].unflatten(dim, features.shape[:-1]))


class Members(nn.Module):
    """Some members of a frozen model's prediction. :meth:`Frozen.returning` makes these."""

    def __init__(self, frozen: Frozen, names: tuple[str, ...]) -> None:
        super().__init__()
        self.frozen, self.names, self.training = frozen, names, False

    def forward(self, x: Tensor, *further: Tensor) -> Any:
        return self.frozen._members(self.names, (x, *further))


def _call(posterior: Any, *inputs: Tensor) -> Moments:
    return exported_moments(posterior, *inputs) if is_traced(inputs[0]) else posterior(*inputs)


def _check_rows(moments: Moments, x: Tensor, dim: int) -> Moments:
    if moments.mean.size(-2) != x.size(dim):
        raise ValueError(
            f"The model gave {moments.mean.size(-2)} outputs for the {x.size(dim)} rows of an input of shape "
            f"{tuple(x.shape)}. A GP takes ... x n x d (so flatten images), and a network takes n first."
        )
    return moments


def _stack(draws: list[Moments]) -> Moments:
    return _combine(draws, lambda parts, _: torch.stack(parts))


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
    if any(
        random_modules(part)
        for part in nn.ModuleList([model, likelihood]).modules()  # type: ignore[list-item]
        if isinstance(part, Likelihood)
    ):
        raise ValueError("GPyTorch never redraws a noise model. Give it a deterministic kernel: ExpectedBaKerKernel.")
    generator = torch.Generator("cpu").manual_seed(check_count("seed", seed, minimum=0))

    with torch.inference_mode(False), torch.no_grad(), full_precision(), seeded(seed):
        snapshot = replicate(nn.ModuleList([model, likelihood]))  # type: ignore[list-item]
        hold(snapshot[0])
        model, likelihood = snapshot.requires_grad_(False).eval()
        for module in random_modules(model):
            if isinstance(module, BatchNormExtractor):
                module.accelerate()
        if likelihood is None and isinstance(getattr(model, "likelihood", None), Likelihood):
            likelihood = model.likelihood
        if not random_modules(model):
            return Frozen([posterior_of(model)] * num_draws, likelihood)
        replicas = (under_draw(model, index, generator) for index in range(num_draws))
        if not _has_two_stages(model):
            return Frozen(map(posterior_of, replicas), likelihood)
        if type(model) is DKLBN and model.inducing_space == "feature" and len(random_modules(model)) == 1:
            return FrozenDeepKernel(model, [_head_of(next(replicas))] * num_draws, likelihood)
        return FrozenDeepKernel(model, map(_head_of, replicas), likelihood)


def _has_two_stages(model: Any) -> bool:
    """Whether the model's GP sees only the features of an extractor whose only draws are its statistics."""
    if type(model) not in (DKLBN, ExactDKLBN) or type(model.extractor) is not BatchNormExtractor:
        return False  # a subclass may do anything
    if type(model) is ExactDKLBN and type(model.likelihood) not in INPUT_FREE_LIKELIHOODS:
        return False
    return not has_forward_hooks(model.extractor) and random_modules(model.extractor) == [model.extractor]


def under_draw(model: nn.Module, index: int, generator: torch.Generator) -> nn.Module:
    """A copy of ``model`` under its next draw, sharing its tensors."""
    replica = replicate(model, share_tensors=True)
    for module in random_modules(replica):
        module.redraw(new_seed(generator), index)
    return replica


def _head_of(replica: Any) -> Posterior:
    replica.drop_extractor()
    return posterior_of(replica)


def _count_draws(model: nn.Module, num_draws: int | None) -> int:
    stored = stored_draws(model)
    if num_draws is None:
        return stored or (DEFAULT_NUM_DRAWS if random_modules(model) else 1)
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
            "and no input_transform, or use its own posterior method; BaKerGP's is the mixture over draws."
        )
    for module in model.modules():
        if isinstance(module, DeepGP):
            raise TypeError(
                "A DeepGP samples its own hidden layers, which are no draws. Call it as GPyTorch's guide does."
            )
        if getattr(module, "grid_is_dynamic", False):
            raise ValueError(
                "A grid that follows the inputs makes one prediction depend on the others. Pass grid_bounds=."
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
