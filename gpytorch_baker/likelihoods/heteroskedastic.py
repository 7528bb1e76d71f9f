"""Gaussian noise whose variance is a learned function of the inputs."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.constraints import Interval
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.priors import Prior
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._utils.checks import check_noise
from .._utils.host import is_traced, replicate
from .._utils.protocols import inherits
from ..bridge.kl_term import add_likelihood_to_objectives, start_evaluation
from ..nn.field import BaKerField, Field, check_field
from .gaussian import Gaussian
from .observations import check_targets, register_observation_model

CHUNK_ROWS = 8192


class HeteroskedasticLikelihood(GaussianLikelihood):
    r"""Gaussian noise that differs from place to place.

    .. math:: \sigma^2(x) = s \, e^{g(x)}

    :math:`s` is ``noise``, as in ``GaussianLikelihood``, and :math:`g` is a :class:`~gpytorch_baker.nn.BaKerField`. It
    starts at zero, and its KL adds itself to GPyTorch's objectives. Only the part of :math:`s` above the constraint's
    lower bound is scaled, so that bound holds everywhere.

    It needs the inputs: ``mll(model(x), y, x)`` for an exact GP, ``elbo(model(x), y, x=x)`` for a variational one, and
    ``likelihood(model(x), x)``. :func:`~gpytorch_baker.predict`, ``MonteCarloObjective`` and ``parallelize`` pass them
    by themselves.

    :param num_dims: The number of input columns.
    :param noise: Known variances of the training rows, to which the learned one is added. For a minibatch or for test
        rows, pass theirs as ``noise=`` in the call.
    :param field: One with a single output, in the place of the likelihood's own.
    :param options: Those of ``BaKerField``, such as ``num_pairs``.

    >>> likelihood, x = HeteroskedasticLikelihood(2), torch.randn(5, 2)
    >>> torch.allclose(likelihood.noise_at(x), likelihood.noise)
    True
    """

    known_noise: Tensor | None

    def __init__(
        self,
        num_dims: int,
        *,
        noise: Tensor | None = None,
        field: Field | None = None,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        **options: Any,
    ) -> None:
        field = BaKerField(num_dims, 1, **options) if field is None else check_field(field, num_dims, 1, options)
        super().__init__(noise_prior=noise_prior, noise_constraint=noise_constraint, batch_shape=field.batch_shape)
        self.field: Any = field
        self.register_buffer("known_noise", None if noise is None else check_noise(noise, in_step=True).detach())
        add_likelihood_to_objectives(self)

    def noise_at(self, x: Tensor) -> Tensor:
        r""":math:`\sigma^2(x)` under the current draw, without any known noise: ``... x n``."""
        floor = self.noise_covar.raw_noise_constraint.lower_bound
        return floor + (self.noise - floor) * self.field(x).squeeze(-1).exp()

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        """Set the scale of the field. :func:`~gpytorch_baker.initialize_from_data` calls this."""
        getattr(self.field, "field", self.field).initialize_from_inputs(x, None)

    def _shaped_noise_covar(
        self, base_shape: torch.Size, *params: Any, x: Any = None, noise: Tensor | None = None, **_: Any
    ) -> DiagLinearOperator:
        start_evaluation()
        x = _first_input(params or x)
        if len(base_shape) == 0 or x.size(max(x.dim() - 2, 0)) != base_shape[-1]:
            raise ValueError(
                f"The likelihood got inputs of shape {tuple(x.shape)} for latent values of shape {tuple(base_shape)}. "
                "Pass the inputs that the model was called with. For several outputs give it a batch_shape."
            )
        variance, known = self.noise_at(x), self.known_noise if noise is None else check_noise(noise, in_step=True)
        if known is not None and known.dim() and known.size(-1) != base_shape[-1]:
            raise ValueError(
                f"The noise is known for {known.size(-1)} rows, but there are {base_shape[-1]}. Pass noise= for these."
            )
        variance = variance if known is None else variance + known
        return DiagLinearOperator(variance.expand(torch.broadcast_shapes(variance.shape, base_shape)))

    def expected_log_prob(self, target: Tensor, input: Any, *params: Any, **kwargs: Any) -> Tensor:
        return super().expected_log_prob(_checked_targets(target, input), input, *params, **kwargs)

    def log_marginal(self, observations: Tensor, function_dist: Any, *params: Any, **kwargs: Any) -> Tensor:
        return super().log_marginal(_checked_targets(observations, function_dist), function_dist, *params, **kwargs)

    def get_fantasy_likelihood(self, noise: Tensor | None = None, **_: Any) -> "HeteroskedasticLikelihood":
        if (self.known_noise is None) != (noise is None):
            raise ValueError("Pass noise= for the new rows if and only if the likelihood has known noise.")
        likelihood = replicate(self)
        if self.known_noise is not None and noise is not None:
            likelihood.known_noise = torch.cat([self.known_noise.expand(*noise.shape[:-1], -1), noise], -1)
        return likelihood


@register_observation_model(HeteroskedasticLikelihood)
class Heteroskedastic(Gaussian):
    """The option ``noise`` gives known variances, which are added to the learned ones."""

    export_obstacle = None

    @classmethod
    def serves(cls, likelihood: Any) -> bool:
        return inherits(likelihood, HeteroskedasticLikelihood, "forward", "marginal", "_shaped_noise_covar")

    def check(self) -> None:
        self.require_outputs(1)
        self.known = self._known_noise(self.options["noise"]) if "noise" in self.options else None

    @functools.cached_property
    def noise(self) -> Tensor:
        if self.known is None and self.likelihood.known_noise is not None:
            raise ValueError("The likelihood does not know the noise at new points. Pass noise=, which may be 0.")
        x = _first_input(self.inputs or self.options.get("x"))
        dim = max(x.dim() - 2, 0)
        chunks = [x] if is_traced(x) or x.size(dim) <= CHUNK_ROWS else x.split(CHUNK_ROWS, dim)
        learned = torch.cat([self.likelihood.noise_at(chunk) for chunk in chunks], -1)[..., None, None]
        return learned if self.known is None else learned + self.known


def _first_input(inputs: Sequence[Any] | Tensor | None) -> Tensor:
    """GPyTorch passes the inputs one by one from its objectives, and as one list from ``ExactGP``."""
    while isinstance(inputs, (list, tuple)) and inputs:
        inputs = inputs[0]
    if not isinstance(inputs, Tensor):
        raise TypeError(
            "A HeteroskedasticLikelihood needs the inputs. Call mll(model(x), y, x) for an exact GP, "
            "elbo(model(x), y, x=x) for a variational one, or likelihood(model(x), x)."
        )
    return inputs


def _checked_targets(y: Tensor, latent: Any) -> Tensor:
    """Refuse a column, which would broadcast against the rows."""
    return y if y.shape[-1:] == latent.mean.shape[-1:] else check_targets("target", y, latent.mean.shape, 1)
