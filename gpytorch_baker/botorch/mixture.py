"""BoTorch's model interface, for a GP that is trained on one draw per step and predicts with K."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.fit import _fit_fallback
from botorch.models import SingleTaskGP
from botorch.models.utils import fantasize
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.posteriors.fully_bayesian import GaussianMixturePosterior
from botorch.sampling import MCSampler
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.mlls import MarginalLogLikelihood
from linear_operator.operators import BlockDiagLinearOperator, DiagLinearOperator
from torch import Tensor, nn

from .._utils.checks import check_columns, check_tensor
from .._utils.host import replicate
from .._utils.memory import MATRIX_BYTES, require_memory
from .._utils.parameters import state_fingerprint
from ..linalg.dense import join
from ..posteriors.batched import Mixture, Prior, expand, join_values
from .fit import fit_over_draws
from .moment_matched import MomentMatched
from .outputs import keep_outputs


class _Cache:
    """Holds the factorizations, and leaves them out of a copy or a pickle of the model."""

    def __init__(self, conditional: Mixture | None = None, model: nn.Module | None = None) -> None:
        self.conditional, self.fingerprint = conditional, model and state_fingerprint(model)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Cache, ()


class MixturePosterior(GaussianMixturePosterior):
    @property
    def mixture_variance(self) -> Tensor:
        """From the deviations of the means. BoTorch takes a difference of squares, which fails far from zero."""
        return (self.variance + (self.mean - self.mixture_mean.unsqueeze(-3)).square()).mean(-3)


class MixtureGP(SingleTaskGP):
    """What :class:`BaKerGP` and :class:`DKLBNGP` share. To BoTorch this is an ensemble, with a member for each draw.

    BoTorch wants the draws last among the batch dimensions, ``... x batch_shape x K x n x d``, and the modules need
    them left of their own. The public methods convert.
    """

    num_draws: int
    fit_defaults: Mapping[str, Any] = {}  # for fit_over_draws
    _is_ensemble = True
    _cache = _Cache()

    @property
    def batch_shape(self) -> torch.Size:
        """The batch shape of the data, then ``num_draws``."""
        fantasies = self.train_targets.shape[: -len(self._aug_batch_shape) - 2]
        return torch.Size([*fantasies, *self._input_batch_shape, self.num_draws])

    @classmethod
    def construct_inputs(cls, training_data: Any, **options: Any) -> dict[str, Any]:
        """The constructor's arguments, as Ax asks for them. Its ``model_options`` are passed on."""
        return super().construct_inputs(training_data) | options

    def custom_fit(self, mll: MarginalLogLikelihood, **options: Any) -> MarginalLogLikelihood:
        """What ``fit_gpytorch_mll`` calls: its usual routine, with :func:`fit_over_draws` as the default optimizer."""
        return _fit_fallback(mll, **{"optimizer": functools.partial(fit_over_draws, **self.fit_defaults), **options})

    def posterior(  # type: ignore[override]
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The mixture at ``X`` (``... x q x d``): a ``GaussianMixturePosterior`` of shape ``... x K x q x m``.

        Its ``mean`` and ``variance`` are those of each draw; ``mixture_mean`` and ``mixture_variance`` combine them.

        :param observation_noise: True for the likelihood's noise, or a variance for each row of ``X``,
            ``... x q x m``, in the units of the transformed outcomes.
        """
        conditional = self.conditional()
        X = self._with_draws(self.transform_inputs(self._checked("X", X)))
        check_columns(X, self.train_inputs[0].size(-1), type(self).__name__)
        x, has_outputs = self._as_inputs(self._draws_first(X)), self.num_outputs > 1
        move = -len(self._aug_batch_shape) - 1, -1 - has_outputs
        mean, covariance = conditional.moments(x, *move)
        if observation_noise is not False:
            known = self._known_noise(None if observation_noise is True else observation_noise)
            noise = conditional.prior.noise(expand(x, self._aug_batch_shape), known)
            noise = noise.expand_as(mean.movedim(move[1] - 1, move[0] - 1)).movedim(move[0] - 1, move[1] - 1)
            covariance = covariance + DiagLinearOperator(noise)

        transform = self._transform_over_draws()
        if has_outputs and output_indices is not None:
            index = output_indices if len(output_indices) > 1 else output_indices[0]
            mean, covariance = mean[..., index, :], covariance.to_dense()[..., index, :, :]
            has_outputs = len(output_indices) > 1
            transform = None if transform is None else transform.subset_output(output_indices)
        posterior = GPyTorchPosterior(
            MultitaskMultivariateNormal(mean.mT, BlockDiagLinearOperator(covariance), interleaved=False)
            if has_outputs
            else MultivariateNormal(mean, covariance)
        )
        if transform is not None:
            posterior = transform.untransform_posterior(posterior, X=X)
        if posterior_transform is not None:
            posterior = posterior_transform(posterior=posterior, X=X)
        return MixturePosterior(posterior.distribution) if type(posterior) is GPyTorchPosterior else posterior

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> "MixtureGP":  # type: ignore[override]
        """A copy with further rows, and the same hyperparameters and draws. The draws keep their equal weights.

        ``X``, ``Y`` and ``noise`` have the dimensions of the training data. Or, as for BoTorch's own ensembles, they
        have more, and then dimension -3 is that of the draws, of size 1 or ``num_draws``.

        :param noise: The variance of ``Y``, in the units of the transformed outcomes.
        """
        X, Y = self._arranged("X", X), self._arranged("Y", Y)
        known = None if noise is None else self._as_targets(self._arranged("noise", noise))
        return self._given(X, Y, known)

    def fantasize(  # type: ignore[override]
        self, X: Tensor, sampler: MCSampler, observation_noise: Tensor | None = None, propagate_grads: bool = True
    ) -> "MixtureGP":
        """Condition each draw on its own samples at ``X``. Gradients always reach ``X``.

        The result is a batch of ``num_fantasies x ... x K`` GPs that an acquisition function does not average over:
        BoTorch's knowledge gradient does that itself, and would else do it twice.
        """
        with fantasize():
            noise = True if observation_noise is None else observation_noise
            posterior: Any = self.posterior(X, observation_noise=noise)
            # A ModelList gives no rows to the members that a decoupled step leaves out.
            Y = sampler(posterior) if X.size(-2) else posterior.mean.expand(sampler.sample_shape + posterior.mean.shape)
            model = self.given_samples(X, Y, observation_noise)
        model._is_ensemble = False
        return model

    def given_samples(self, X: Tensor, Y: Tensor, observation_noise: Tensor | None) -> "MixtureGP":
        """Condition on samples ``Y`` that are shaped as the posterior at ``X``, or have 1 for its draws."""
        known = self._known_noise(observation_noise)
        return self._given(self._draws_first(self._with_draws(X)), self._draws_first(Y), known)

    def get_fantasy_model(self, inputs: Any, targets: Tensor, **kwargs: Any) -> "MixtureGP":
        raise NotImplementedError(
            f"GPyTorch's get_fantasy_model knows one draw only. Call the {type(self).__name__}'s own "
            "condition_on_observations; in a ModelListGP, call that of each member."
        )

    def conditional(self) -> Mixture:
        """Put the model in eval mode, and return its draws with their factorizations."""
        self.eval()
        if self._cache.conditional is None or self._cache.fingerprint != state_fingerprint(self):
            batch_shape, x = torch.Size([self.num_draws, *self._aug_batch_shape]), self.train_inputs[0]
            require_memory(
                MATRIX_BYTES * batch_shape.numel() * x.size(-2) ** 2,
                x.device,
                f"A GP on {x.size(-2):,} rows under {self.num_draws} draws",
                "Lower num_draws, or use fewer rows.",
            )
            with torch.inference_mode(False):
                prior = Prior(self, batch_shape)
                conditional = Mixture.given(prior, x, self.train_targets, prior.noise(x))
            self._cache = _Cache(conditional, self)
            return conditional
        return self._cache.conditional

    def subset_output(self, idcs: list[int]) -> "MixtureGP":
        """A copy with these outputs and their fitted parameters. It has draws of its own."""
        if not idcs or not all(0 <= index < self.num_outputs for index in idcs):
            raise ValueError(f"idcs must be some of the {self.num_outputs} outputs, but got {idcs}.")
        model = replicate(self)
        if self.num_outputs > 1:
            model._keep_outputs(idcs)
        return model

    def _keep_outputs(self, indices: list[int]) -> None:
        self._num_outputs, self._aug_batch_shape = len(indices), keep_outputs(self, self._aug_batch_shape, indices)

    def moment_matched(self) -> MomentMatched:
        """A model of one Gaussian with the mixture's mean and covariance, for what takes no ensemble.

        >>> from botorch.acquisition import qMaxValueEntropy
        >>> from gpytorch_baker.botorch import BaKerGP
        >>> X = torch.rand(10, 2, dtype=torch.float64)
        >>> acquisition = qMaxValueEntropy(BaKerGP(X, X.sum(-1, keepdim=True)).moment_matched(), torch.rand_like(X))
        >>> acquisition(X[:3, None]).shape
        torch.Size([3])
        """
        return MomentMatched(self)

    def set_train_data(self, inputs: Any = None, targets: Tensor | None = None, strict: bool = True) -> None:
        super().set_train_data(inputs, targets, strict)
        self._cache = _Cache()

    def _clear_cache(self) -> None:
        super()._clear_cache()
        self._cache = _Cache()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        targets = self.train_targets
        super()._apply(*args, **kwargs)
        if self.train_targets is not targets:  # acquisition functions call to(device) at each evaluation
            self._cache = _Cache()
        return self

    def _given(self, X: Tensor, Y: Tensor, known: Tensor | None) -> "MixtureGP":
        """Condition on untransformed rows, whose draws stand first if they have any."""
        old, transformed = self.conditional(), self.transform_inputs(X)
        is_fixed = isinstance(self.likelihood, FixedNoiseGaussianLikelihood)
        if is_fixed and known is None:
            raise ValueError("The model was given train_Yvar, so new rows need their variance too. Pass noise=.")
        check_columns(transformed, self.train_inputs[0].size(-1), type(self).__name__)
        if Y.shape[-2:] != (transformed.size(-2), self.num_outputs):
            raise ValueError(
                f"Y must have shape ... x {transformed.size(-2)} x {self.num_outputs}, but it ends in "
                f"{tuple(Y.shape[-2:])}. Give it a row for each input and a column for each output."
            )
        if hasattr(self, "outcome_transform"):
            Y, _ = self.outcome_transform(Y, X=transformed)
        x, y = expand(self._as_inputs(transformed), self._aug_batch_shape), self._as_targets(Y)
        if known is not None:
            known = known.expand(*known.shape[:-1], y.size(-1))
        noise = join_values(old.noise, old.prior.noise(x, known))
        inputs, targets = join([self.train_inputs[0], x]), join_values(self.train_targets, y)
        shape = noise.shape if known is not None else ()  # a learned noise differs between draws; the targets do not
        targets = targets.expand(torch.broadcast_shapes(targets.shape, inputs.shape[:-1], shape))

        model = replicate(self)
        model.set_train_data(inputs, targets, strict=False)
        conditional = Mixture.given(old.prior, inputs, targets, noise)
        model._append(self._as_inputs(X), known if is_fixed else None, conditional)
        return model

    def _append(self, untransformed: Tensor, known: Tensor | None, conditional: Mixture) -> None:
        if hasattr(self, "input_transform"):
            self._original_train_inputs: Tensor = join([self._original_train_inputs, untransformed]).detach()
        if known is not None:
            self.likelihood.noise_covar.noise = join_values(self.likelihood.noise_covar.noise, known).detach()
        self._cache = _Cache(conditional, self)

    def _with_draws(self, rows: Tensor) -> Tensor:
        """Test rows with a dimension for the draws. A fantasy is a plain batch, whose rows may bring their own."""
        return rows if not self._is_ensemble and rows.dim() - 2 >= len(self.batch_shape) else rows.unsqueeze(-3)

    def _checked(self, name: str, rows: Tensor) -> Tensor:
        if check_tensor(name, rows, self.train_targets.dtype).dim() < 2:
            raise ValueError(f"{name} must have rows and columns, but has shape {tuple(rows.shape)}. Unsqueeze it.")
        return rows

    def _arranged(self, name: str, rows: Tensor) -> Tensor:
        """``rows`` with the draws first, if it has more dimensions than the training data."""
        if self._checked(name, rows).dim() <= len(self._input_batch_shape) + 2:
            return rows
        if rows.size(-3) not in (1, self.num_draws):
            raise ValueError(
                f"{name} has shape {tuple(rows.shape)}, and its dimension -3 is that of the {self.num_draws} draws. "
                f"To give all draws the same rows, pass {name}.unsqueeze(-3)."
            )
        return self._draws_first(rows)

    def _draws_first(self, rows: Tensor) -> Tensor:
        """From ``... x batch_shape x K x n x d`` to ``... x K x batch_shape x n x d``."""
        depth = len(self._input_batch_shape)
        return expand(rows, (1,) * (depth + 1)).movedim(-3, -3 - depth)

    def _as_inputs(self, X: Tensor) -> Tensor:
        return X.unsqueeze(-3) if self.num_outputs > 1 else X

    def _as_targets(self, Y: Tensor) -> Tensor:
        return Y.mT if self.num_outputs > 1 else Y.squeeze(-1)

    def _known_noise(self, noise: Tensor | None) -> Tensor | None:
        """The noise that was given for the rows of an ``X``, or as in ``SingleTaskGP`` the mean of ``train_Yvar``."""
        if noise is not None:
            return self._as_targets(self._draws_first(self._with_draws(self._checked("observation_noise", noise))))
        is_fixed = isinstance(self.likelihood, FixedNoiseGaussianLikelihood)
        return self.likelihood.noise_covar.noise.mean(-1, keepdim=True) if is_fixed else None

    def _transform_over_draws(self) -> Any:
        """The outcome transform, with a dimension for the draws after the batch dimensions of its statistics."""
        transform = getattr(self, "outcome_transform", None)
        if transform is not None and self._input_batch_shape:
            transform = copy.deepcopy(transform)
            for module in transform.modules():
                for name, buffer in list(module.named_buffers(recurse=False)):
                    if buffer.dim() > 2:
                        setattr(module, name, buffer.unsqueeze(-3))
        return transform
