"""A model under K fixed draws."""

import copy
import sys
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from gpytorch.likelihoods import LikelihoodList
from gpytorch.models import ExactGP
from linear_operator import LinearOperator
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._utils.checks import check_count, check_option, check_tensor
from .._utils.host import GaussianLikelihoodBase, is_traced, is_transformed
from .._utils.memory import MATRIX_BYTES, require_memory
from .._utils.precision import full_precision
from .._utils.rows import Inputs, as_inputs, loader_inputs, row_dim
from ..export.moments import exported_moments, exported_observations
from ..export.tracing import folding_constants, is_export
from ..likelihoods import GaussianSites, ObservationModel, observation_model
from ..likelihoods.gaussian import DrawnNoise, Gaussian
from ..likelihoods.observations import observation_model_type
from ..linalg.moments import Moments, combine
from ..posteriors import DensePosterior, Posterior
from ..posteriors.batched import Mixture
from ..posteriors.neighborhoods import Transient
from ..posteriors.recomputed import RecomputedPosterior
from .paths import SamplePaths
from .prediction import Prediction

DEFAULT_BATCH_SIZE = 512
HEAD_BATCH_SIZE = 1024
LATENT = ("mean", "variance", "stddev", "conditional_variance", "draw_variance", "draw_means", "draw_variances")
OBSERVED = ("observed_mean", "observed_variance", "probs", "draw_probs")


class Frozen(nn.Module):
    """A snapshot of a model under K fixed draws, with their factorizations. :func:`freeze` makes these.

    Later changes to the model do not reach it, and it stays in eval mode. ``torch.export.export`` and
    ``torch.onnx.export`` take it as it is, with any number of rows.
    """

    def __init__(self, posteriors: Iterable[Posterior], likelihood: nn.Module | None) -> None:
        super().__init__()
        self.posteriors = nn.ModuleList(posteriors)
        self.likelihood = likelihood  # or, if it is random, a ModuleList with its copy under each draw
        self.training = False

    @property
    def num_draws(self) -> int:
        return len(self.posteriors)

    @property
    def _model(self) -> Any:
        return self.posteriors[0].model

    @property
    def _recomputes(self) -> bool:
        return isinstance(self.posteriors[0], RecomputedPosterior)

    def train(self, mode: bool = True) -> "Frozen":
        return self

    def forward(self, x: Tensor, *further: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the latent mixture, differentiable in ``x`` and any further inputs."""
        return self._members(("mean", "variance"), (x, *further))

    def returning(self, *names: str) -> nn.Module:
        """A module that maps ``x`` to these members of its :class:`Prediction`, so that they can be exported.

        It returns a tensor for one name and a tuple for several, and shares this module's tensors.

        >>> from gpytorch.likelihoods import BernoulliLikelihood
        >>> from gpytorch_baker import freeze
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
            return attrgetter(*names)(self._prediction(as_inputs(self._model, x, "x"), likelihood))

    def _prediction(self, inputs: tuple[Tensor, ...], likelihood: nn.Module | None) -> Prediction:
        """In one batch, with gradients."""
        if is_traced(inputs[0]):
            return self._exported_prediction(inputs, likelihood)
        return Prediction(_observations(likelihood, self._moments(inputs), inputs))

    def _exported_prediction(self, inputs: tuple[Tensor, ...], likelihood: nn.Module | None) -> Prediction:
        if self._recomputes:
            raise RuntimeError("The draws' factorizations are too large to keep in memory. Export fewer draws.")
        latent = _check_rows(self._draw_moments(inputs), inputs[0], row_dim(self._model, inputs[0]))
        return Prediction(exported_observations(self._model, _observations(likelihood, latent, inputs)))

    def _exported_members(self, names: tuple[str, ...], x: tuple[Tensor, ...], likelihood: nn.Module | None) -> Any:
        inputs = as_inputs(self._model, x, "x")
        prediction, dim = self._exported_prediction(inputs, likelihood), row_dim(self._model, inputs[0])
        # A graph cannot raise, and a ReLU or a clamp may turn NaN into a number.
        entries = [(part if part.is_floating_point() else part.float()).isfinite().unsqueeze(-1) for part in inputs]
        is_valid = torch.cat([part.movedim(dim, 0).flatten(1) for part in entries], 1).all(1)
        results = tuple(
            getattr(prediction, name).where(
                is_valid.unsqueeze(-1) if name.endswith("probs") or prediction.latent.mean.size(-1) > 1 else is_valid,
                torch.nan,
            )
            for name in names
        )
        return results if len(names) > 1 else results[0]

    @torch.no_grad()
    @full_precision()
    def predict(
        self, x: Inputs | Iterable[Any], *, batch_size: int | None = None, noise: Tensor | float | None = None
    ) -> Prediction:
        """The mixture at ``x``, without gradients. See :func:`predict`."""
        size = DEFAULT_BATCH_SIZE if batch_size is None else check_count("batch_size", batch_size)
        batches = loader_inputs(self._model, x) if isinstance(x, DataLoader) else [as_inputs(self._model, x, "x")]  # type: ignore[arg-type]
        likelihood = self.likelihood[0] if isinstance(self.likelihood, nn.ModuleList) else self.likelihood
        reads_inputs = observation_model_type(likelihood).reads_inputs(likelihood)
        pieces, kept = [], []
        if self._recomputes and (batches := list(batches)):  # each call factorizes, so make only one
            batches, size = [self._joined(batches)], sys.maxsize
        for batch in batches:
            pieces += [self._moments(chunk) for chunk in self._chunks(batch, size)]
            kept += [batch] if reads_inputs else []
        if not pieces:
            raise ValueError("The DataLoader gave no batch. Pass one over the test inputs.")
        return Prediction(_observations(self.likelihood, combine(pieces), self._joined(kept), noise))

    def predict_mean(self, x: Inputs) -> Tensor:
        """``predict(x).mean``. A ``FieldGP`` that predicts exactly needs no solve for it, and is far quicker."""
        return self.predict(x).mean

    def _joined(self, batches: Iterable[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        return tuple(torch.cat(parts, row_dim(self._model, parts[0])) for parts in zip(*batches, strict=True))

    @full_precision()
    def covariance(self, x: Inputs) -> Tensor:
        r"""The joint covariance of the latent mixture, ``n x n``, differentiable in ``x``.

        .. math:: \frac{1}{K} \sum_k \big( \Sigma_k + (\mu_k - \bar\mu) (\mu_k - \bar\mu)^T \big)

        For several outputs it is ``nT x nT``, with the outputs of a row next to each other.
        """
        inputs = as_inputs(self._model, x, "x")
        count = inputs[0].size(row_dim(self._model, inputs[0]))
        require_memory(MATRIX_BYTES * count**2, inputs[0].device, f"The covariance of {count:,} rows", "Ask for fewer.")
        means = self._moments(inputs).mean.flatten(-2).movedim(0, -1)
        deviations = means - means.mean(-1, keepdim=True)
        total = sum(covariance.to_dense() for covariance in self.draw_covariances(x))
        return (total + deviations @ deviations.mT) / self.num_draws

    def draw_covariances(self, x: Inputs, draws: Iterable[int] | None = None) -> Iterator[LinearOperator]:
        """The joint latent covariance under each of these draws (default: all), one at a time."""
        inputs = self._posterior_inputs(as_inputs(self._model, x, "x"))
        for index in range(self.num_draws) if draws is None else draws:
            with full_precision():
                covariance = self.posteriors[index].covariance(*inputs[index])  # type: ignore[operator]
            yield covariance

    @torch.no_grad()
    @full_precision()
    def update(self, x: Inputs, y: Tensor, noise: Tensor | float | None = None) -> None:
        """Condition every draw of a GP on further rows. The hyperparameters and the weights of the draws stay.

        An exact GP extends its factorization, in :math:`O(n^2)` time for a row. A variational GP takes its present
        posterior for the prior of these rows.

        :param noise: The known noise variance of the new rows, as for :func:`predict`.
        """
        inputs = as_inputs(self._model, x, "x")
        first = self.posteriors[0](*self._posterior_inputs(inputs)[0])  # only its shape is needed
        latent = _stack([first] * self.num_draws)
        observations = _observations(self.likelihood, latent, inputs, noise)
        if not isinstance(observations, Gaussian):
            raise TypeError("Only a GP with Gaussian noise can be updated. Train on all rows, and freeze again.")
        y = observations.as_outputs("y", check_tensor("y", y))
        self.condition(inputs, y, observations.noise.expand(*latent.mean.shape, -1))

    @torch.inference_mode(False)
    @torch.no_grad()
    @full_precision()
    def condition(self, inputs: tuple[Tensor, ...], y: Tensor, noise: Tensor) -> None:
        """:meth:`update`, for targets ``... x n x T`` and the noise's covariances ``K x ... x n x T x T``."""
        if not (noise.diagonal(dim1=-1, dim2=-2) > 0).all():
            raise ValueError("noise must be positive. Give exact values a small one.")
        inputs, y, noise = tuple(x.clone() for x in inputs), y.clone(), noise.clone()  # a posterior may keep them
        each: Any = list(zip(self.posteriors, self._posterior_inputs(inputs), noise, strict=True))
        # Draws that share a posterior go on sharing it if their rows and their noise are the same too.
        keys = [(one, id(rows), 0 if torch.equal(own, noise[0]) else k) for k, (one, rows, own) in enumerate(each)]
        distinct = dict(zip(keys, each, strict=True))
        updated = {key: posterior.updated(rows, y, block) for key, (posterior, rows, block) in distinct.items()}
        self.posteriors = nn.ModuleList(updated[key] for key in keys)

    def sample_paths(self, num_paths: int = 1, *, seed: int = 0) -> SamplePaths:
        """Samples of the latent function, as a function: the same ones at every call, and differentiable.

        Each is made under one of the draws, from random features of the prior and Matheron's rule.

        >>> from gpytorch_baker import freeze
        >>> from gpytorch_baker.models import DKLBN
        >>> from gpytorch_baker.nn import BatchNormExtractor, collect_statistics
        >>> model = DKLBN(BatchNormExtractor.mlp(3), num_inducing=8)
        >>> collect_statistics(model, torch.randn(200, 3))
        >>> freeze(model).sample_paths(8)(torch.randn(5, 3)).shape
        torch.Size([8, 5])
        """
        return SamplePaths(self, num_paths, seed)

    def snapshot(self) -> "Frozen":
        """A copy that shares all tensors. An update of one does not reach the other."""
        twin = object.__new__(type(self))
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def _posterior_inputs(self, inputs: tuple[Tensor, ...]) -> list[tuple[Tensor, ...]]:
        """What each of the posteriors is called with."""
        return [inputs] * self.num_draws

    def _chunks(self, inputs: tuple[Tensor, ...], size: int) -> Iterator[tuple[Tensor, ...]]:
        dim = row_dim(self._model, inputs[0])
        return zip(*(x.split(size, dim) for x in inputs), strict=True)

    def _moments(self, inputs: tuple[Tensor, ...]) -> Moments:
        """The moments under every draw, ``K x ... x n x T``."""
        dim = row_dim(self._model, inputs[0])
        if inputs[0].size(dim) == 0:  # GPyTorch needs at least one row
            stand_in = tuple(x.new_zeros(*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x in inputs)
            return combine([self._moments(stand_in)], lambda parts, dim: parts[0].narrow(dim, 0, 0))
        moments = _check_rows(self._draw_moments(inputs), inputs[0], dim)
        if not (moments.mean.isfinite().all() and moments.variance.isfinite().all()):
            raise ValueError("The model gives NaN or infinite values. Train it again with a lower learning rate.")
        return moments

    def _draw_moments(self, inputs: tuple[Tensor, ...]) -> Moments:
        results = {distinct: _call(distinct, *inputs) for distinct in self.posteriors.children()}
        return _stack([results[posterior] for posterior in self.posteriors])


class FrozenDense(Frozen):
    """An exact GP whose mean and kernel take a batch of inputs. Without gradients, it runs under all draws at once."""

    def __init__(self, posteriors: Iterable[Posterior], likelihood: nn.Module | None) -> None:
        super().__init__(posteriors, likelihood)
        self._cache = Transient()

    @staticmethod
    def serves(posterior: Posterior) -> bool:
        """A module of the user's might not take a batch."""
        model = posterior.model
        if not (isinstance(posterior, DensePosterior) and getattr(model, "has_plain_prior", False)):
            return False
        parts = (*model.mean_module.modules(), *model.covar_module.modules())
        return all(type(part).__module__.startswith(("gpytorch", "torch.nn")) for part in parts)

    def _marginals(self, x: Tensor, with_variances: bool) -> Moments:
        """Threads that get here together build equal mixtures."""
        if self._cache.get("posteriors") is not self.posteriors:
            with torch.inference_mode(False), torch.no_grad():
                self._cache.update(mixture=Mixture.of(self.posteriors), posteriors=self.posteriors)  # type: ignore[arg-type]
        return self._cache["mixture"].marginals(x, with_variances)

    def _draw_moments(self, inputs: tuple[Tensor, ...]) -> Moments:
        if torch.is_grad_enabled() or is_traced(inputs[0]) or is_transformed() or inputs[0].dim() > 2:
            return super()._draw_moments(inputs)
        return self._marginals(inputs[0], True)

    @torch.no_grad()
    @full_precision()
    def predict_mean(self, x: Inputs) -> Tensor:
        (rows,) = as_inputs(self._model, x, "x")
        if rows.dim() > 2 or not len(rows):
            return super().predict_mean(x)
        return self._marginals(rows, False).mean.mean(0).squeeze(-1)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._cache.clear()
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._cache.clear()
        return super()._apply(*args, **kwargs)


class FrozenDeepKernel(Frozen):
    """A GP on a network's features: the extractor runs under all draws at once, then ``posteriors`` on its output."""

    def __init__(self, model: nn.Module, posteriors: Iterable[Posterior], likelihood: nn.Module | None) -> None:
        super().__init__(posteriors, likelihood)
        self.model = model

    @property
    def _model(self) -> Any:
        return self.model

    def _posterior_inputs(self, inputs: tuple[Tensor, ...]) -> list[tuple[Tensor, ...]]:
        return [(rows,) for rows in self._model.extractor.first_draws(*inputs, self.num_draws)]

    def _draw_moments(self, inputs: tuple[Tensor, ...]) -> Moments:
        chunks: Any = self._chunks(inputs, DEFAULT_BATCH_SIZE) if self._recomputes else [inputs]
        parts = [self._model.extractor.first_draws(*chunk, self.num_draws) for chunk in chunks]
        features = parts[0] if len(parts) == 1 else torch.cat(parts, -2)
        head = self.posteriors[0]
        if head is not self.posteriors[-1] or isinstance(self.model, ExactGP):
            return _stack([_call(posterior, rows) for posterior, rows in zip(self.posteriors, features, strict=True)])
        rows = features.flatten(0, -2)
        chunks = [rows] if is_traced(rows) else rows.split(HEAD_BATCH_SIZE)
        moments = combine([_call(head, chunk) for chunk in chunks])
        return combine([moments], lambda parts, dim: parts[0].unflatten(dim, features.shape[:-1]))


class FrozenAtOnce(Frozen):
    """A model that runs under all draws at once. Its ``posteriors`` serve the joint covariances."""

    def _draw_moments(self, inputs: tuple[Tensor, ...]) -> Moments:
        return self._model.draw_moments(*inputs, self.num_draws)


class Members(nn.Module):
    """Some members of a frozen model's prediction. :meth:`Frozen.returning` makes these."""

    def __init__(self, frozen: Frozen, names: tuple[str, ...]) -> None:
        super().__init__()
        self.frozen, self.names, self.training = frozen, names, False

    def forward(self, x: Tensor, *further: Tensor) -> Any:
        return self.frozen._members(self.names, (x, *further))


def _observations(
    likelihood: nn.Module | None, latent: Moments, inputs: Sequence[Tensor], noise: Tensor | float | None = None
) -> ObservationModel:
    if isinstance(likelihood, nn.ModuleList):
        return DrawnNoise([_observations(each, latent, inputs, noise) for each in likelihood])
    if isinstance(likelihood, GaussianSites):  # whose classes are the model's batch
        is_batch, likelihood = likelihood.targets.dim() > 1, likelihood.likelihood
        latent = Moments(*(part[..., 0].mT for part in latent[:2])) if is_batch else latent
    if noise is None:
        return observation_model(likelihood, latent, inputs)
    if not (likelihood is None or isinstance(likelihood, (GaussianLikelihoodBase, LikelihoodList))):
        raise ValueError(f"noise= is for Gaussian likelihoods, not for a {type(likelihood).__name__}. Leave it out.")
    kind = observation_model_type(likelihood)
    return (kind if issubclass(kind, Gaussian) else Gaussian)(likelihood, latent, inputs, noise=noise)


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
    return combine(draws, lambda parts, _: torch.stack(parts))
