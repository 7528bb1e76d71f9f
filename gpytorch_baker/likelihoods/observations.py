"""What a likelihood makes of a latent Gaussian. Prediction, ``NetworkELBO`` and the estimators all ask here."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, distributions, nn
from torch.distributions import constraints

from .._utils.checks import can_read, dtype_of
from .._utils.host import OneDimensionalLikelihood, skips_validation
from ..linalg.moments import Moments
from .cdf import cdf
from .quadrature import hermite_rule, invert_cdf, log_normal_mean, mixture_grid

NUM_NODES, NUM_TRAINING_NODES = 128, 20


class ObservationModel:
    r"""A likelihood :math:`p(y \mid f)`, joined with the latent Gaussians of some rows under :math:`K` draws.

    This class serves any likelihood of one latent value, by quadrature over its ``forward``. Subclass it to put closed
    forms in the place of any of its methods, and name the subclass with :func:`register_observation_model`.

    :param latent: ``K x ... x n x T``. In training, ``K`` is 1.
    :param inputs: The model's inputs at those rows, for a likelihood that depends on them.
    :param options: For the likelihood's ``forward``.

    >>> from gpytorch import likelihoods
    >>> latent = Moments(torch.zeros(1, 3, 1), torch.ones(1, 3, 1))
    >>> observation_model(likelihoods.LaplaceLikelihood(), latent).quantile(0.5).abs().max() < 1e-6
    tensor(True)
    """

    likelihood: Any = None
    inputs: Sequence[Tensor] = ()
    options: dict[str, Any] = {}

    def __init__(self, likelihood: Any, latent: Moments, inputs: Sequence[Tensor] = (), **options: Any) -> None:
        self.likelihood, self.latent, self.inputs, self.options = likelihood, latent, inputs, options
        self.check()

    def check(self) -> None:
        """Raise unless the likelihood fits the latent values."""
        if isinstance(self.likelihood, OneDimensionalLikelihood):
            self.require_outputs(1)

    def require_outputs(self, count: int) -> None:
        if self.latent.mean.size(-1) != count:
            raise ValueError(
                f"The model has {self.latent.mean.size(-1)} outputs, but its {type(self.likelihood).__name__} takes "
                f"{count}. For several outputs use a MultitaskGaussianLikelihood or a SoftmaxLikelihood of that size."
            )

    @classmethod
    def serves(cls, likelihood: Any) -> bool:
        """Whether the formulas here hold for ``likelihood``, which may be of a subclass. If not, a base's are used."""
        return True

    @classmethod
    def reads_inputs(cls, likelihood: Any) -> bool:
        """Whether ``likelihood`` may depend on the model's inputs."""
        return True

    @classmethod
    def checked_values(cls, likelihood: Any, y: Tensor, name: str) -> Tensor:
        """The targets ``y``, if ``likelihood`` can give them, in the coding that this class uses.

        Only GPyTorch's own likelihoods are asked, since another's ``forward`` may need the model's inputs.
        """
        if isinstance(likelihood, OneDimensionalLikelihood) and type(likelihood).__module__.startswith("gpytorch."):
            with torch.no_grad():
                check_support(likelihood.forward(y.new_zeros(1, dtype=dtype_of(likelihood) or torch.float32)), y, name)
        return y

    @property
    def takes_options(self) -> bool:
        """Whether keyword arguments for the likelihood would have any effect."""
        return True

    @property
    def export_obstacle(self) -> str | None:
        """What keeps :meth:`moments` and :meth:`log_probs` out of an exported graph, if anything does."""
        return f"The quadrature of a {type(self.likelihood).__name__}"

    def as_outputs(self, name: str, y: Tensor) -> Tensor:
        """The targets ``y``, checked, as ``... x n x T``."""
        shape = self.latent.mean.shape[1:]
        y = check_targets(name, y, shape, 2) if shape[-1] > 1 else check_targets(name, y, shape[:-1], 1).unsqueeze(-1)
        return y.to(self.latent.mean)

    def conditional(self, f: Tensor) -> Any:
        """The distribution of each row's observation, for latent values ``... x n x T``."""
        inputs = self.inputs if self.inputs and _takes_inputs(self.likelihood.forward) else ()
        given = self.likelihood.forward(f.squeeze(-1), *inputs, **self.options)
        if given.batch_shape != f.shape[:-1]:
            raise ValueError(
                f"The likelihood must give one distribution per row, {tuple(f.shape[:-1])}, but gave "
                f"{tuple(given.batch_shape)}. Check its batch_shape, and wrap several outputs in Independent."
            )
        return given

    def log_likelihood(self, f: Tensor, y: Tensor) -> Tensor:
        r""":math:`\log p(y \mid f)` of each row: ``... x n``."""
        given = self.conditional(f)
        check_targets("target", y, given.batch_shape + given.event_shape, 1 + len(given.event_shape))
        return given.log_prob(check_support(given, y.to(f.dtype), "target"))

    def expected_log_prob(self, y: Tensor) -> Tensor:
        r""":math:`E \log p(y \mid f)` of each row, for an ELBO."""
        nodes, weights = map(self.latent.mean.new_tensor, hermite_rule(NUM_TRAINING_NODES))
        mean, stddev = self._scalar_latent()
        return torch.tensordot(weights, self.log_likelihood(mean + stddev * nodes.view(-1, *[1] * mean.dim()), y), 1)

    def log_prob(self, y: Tensor) -> Tensor:
        r""":math:`\log E \, p(y \mid f)` of each row under each draw: ``K x ... x n``."""
        means, stddevs = (part.double() for part in self._scalar_latent())
        y = check_targets("y", y, means.shape[1:-1], 1).to(means)

        def under_draw(mean: Tensor, stddev: Tensor) -> Tensor:
            return log_normal_mean(lambda z: self.log_likelihood(mean + stddev * z.unsqueeze(-1), y), mean[..., 0])

        return torch.stack(list(map(under_draw, means, stddevs))).to(self.latent.mean.dtype)

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance of an observation under each draw: ``K x ... x n x T``."""
        mean: Any = sum(weight * _mean_and_variance(given)[0] for weight, given in self._at_nodes())
        terms = ((weight, *_mean_and_variance(given)) for weight, given in self._at_nodes())
        variance: Any = sum(weight * (spread + (each - mean).square()) for weight, each, spread in terms)
        return mean.unsqueeze(-1), variance.unsqueeze(-1)

    def log_probs(self) -> Tensor:
        """The log probability of each class under each draw: ``K x ... x n x C``."""
        if not self.conditional(self.latent.mean).has_enumerate_support:
            raise ValueError(
                f"A {type(self.likelihood).__name__} has no classes. Use observed_mean, observed_variance or interval."
            )
        terms = (math.log(weight) + given.log_prob(given.enumerate_support()) for weight, given in self._at_nodes())
        return functools.reduce(torch.logaddexp, terms).movedim(0, -1)

    def approximate_log_probs(self) -> Tensor:
        """:meth:`log_probs`, or something near it that is fast enough for a search."""
        return self.log_probs()

    @torch.no_grad()
    def quantile(self, probability: float) -> Tensor:
        """Of an observation under the mixture over the draws: ``... x n x T``."""
        values, masses = mixture_grid(*(part.double() for part in self._scalar_latent()))
        given, masses = self.conditional(values), masses.squeeze(-1)
        found = invert_cdf(lambda y: (masses * cdf(given, y)).sum(0), probability, masses[0], given.support.is_discrete)
        return found.unsqueeze(-1).to(self.latent.mean.dtype)

    def sample(self, f: Tensor) -> Tensor:
        """An observation for each row of the latent values ``... x n x T``, in the shape that targets have."""
        return self.conditional(f).sample()

    def under(self, draws: Tensor) -> "ObservationModel":
        """The model for :meth:`sample`, if each entry of ``f`` comes from one of these draws."""
        return self

    def _scalar_latent(self) -> tuple[Tensor, Tensor]:
        if self.latent.mean.size(-1) > 1:
            raise ValueError(
                f"predict cannot integrate a {type(self.likelihood).__name__} over several latent values. Use "
                "prediction.sample(n, observed=True) instead."
            )
        return self.latent.mean, self.latent.variance.sqrt()

    def _at_nodes(self) -> Iterator[tuple[float, Any]]:
        mean, stddev = self._scalar_latent()
        for node, weight in zip(*hermite_rule(NUM_NODES), strict=True):
            yield weight, self.conditional(mean + node * stddev)


class Unobserved(ObservationModel):
    """Latent values without a likelihood. Each question about observations raises."""

    reason = "This needs a likelihood. Pass one: predict(model, x, likelihood). Or, where it applies, observed=False."

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError(self.reason)

    conditional = _scalar_latent = _refuse  # type: ignore[assignment]
    export_obstacle = None

    @classmethod
    def reads_inputs(cls, likelihood: Any) -> bool:
        return False


_MODELS: dict[type, type[ObservationModel]] = {type(None): Unobserved, object: ObservationModel}


def register_observation_model(*likelihood_types: type) -> Callable[[Any], Any]:
    """A class decorator: use this :class:`ObservationModel` for these likelihoods and their subclasses."""

    def register(model: Any) -> Any:
        _MODELS.update(dict.fromkeys(likelihood_types, model))
        return model

    return register


def observation_model_type(likelihood: nn.Module | None) -> type[ObservationModel]:
    """The class that is registered for the likelihood's type, or else for its nearest base."""
    registered = (_MODELS[base] for base in type(likelihood).__mro__ if base in _MODELS)
    return next(model for model in registered if model.serves(likelihood))


def observation_model(
    likelihood: nn.Module | None, latent: Moments, inputs: Sequence[Tensor] = (), **options: Any
) -> ObservationModel:
    """Join latent moments with a likelihood, checking that the two fit. See :class:`ObservationModel`."""
    return observation_model_type(likelihood)(likelihood, latent, inputs, **options)


def check_targets(name: str, y: Tensor, shape: torch.Size, min_dims: int) -> Tensor:
    """Require the last dimensions of ``shape``, at least ``min_dims`` of them."""
    if y.dim() < min_dims or y.shape != shape[-y.dim() :]:
        raise ValueError(
            f"{name} must have shape {tuple(shape[-min_dims:])}, one for each row, but got {tuple(y.shape)}. Give one "
            "output, or class labels, as a vector."
        )
    return y


def check_support(given: Any, y: Tensor, name: str) -> Tensor:
    """Require values that the distribution can give, also in a program that has switched torch's checks off."""
    support = getattr(type(given), "support", None)
    if not isinstance(support, constraints.Constraint) or constraints.is_dependent(support) or skips_validation(given):
        return y
    if can_read(y, in_step=True) and not support.check(y).all():
        raise ValueError(
            f"{name} has values outside the support of a {type(given).__name__} distribution, {support}. Recode them, "
            "or use another likelihood."
        )
    return y


def _takes_inputs(forward: Callable[..., Any]) -> bool:
    """Whether ``forward`` asks for more than the latent values, by ``*params`` or by an argument with no default."""
    second = list(inspect.signature(forward).parameters.values())[1:2]
    return any(p.default is p.empty and p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in second)


def _mean_and_variance(given: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(given, distributions.Categorical):  # whose own are NaN
        return given.mean, given.variance
    levels = torch.arange(given.probs.size(-1)).to(given.probs)
    mean = given.probs @ levels
    return mean, (given.probs * (levels - mean.unsqueeze(-1)).square()).sum(-1)
