"""Any likelihood as Gaussian observations, so that an exact or a neighbour GP can take it."""

from typing import Any

import torch
from gpytorch.likelihoods import BernoulliLikelihood, FixedNoiseGaussianLikelihood, Likelihood, SoftmaxLikelihood
from torch import Tensor

from .._utils.checks import check_tensor
from .multinomial_probit import MultinomialProbitLikelihood
from .observations import observation_model_type
from .propagation import DAMPING, Evidence, Sites, evidence_of, first_sites


class GaussianSites(FixedNoiseGaussianLikelihood):
    r"""Expectation propagation: each observation is replaced by a Gaussian one, its *site*.

    .. math:: p(y_i \mid f_i) \approx c_i \, N(t_i \mid f_i, s_i)

    Build an exact or a neighbour GP on ``sites.targets``, with this as its likelihood. :func:`~gpytorch_baker.fit` and
    :class:`~gpytorch_baker.mlls.BlockMarginalLogLikelihood` improve the sites as they train, and
    :func:`~gpytorch_baker.predict` gives the predictions of ``likelihood``.

    :param likelihood: One of a single latent value, or a ``MultinomialProbitLikelihood``. Its parameters are trained.
    :param train_y: The ``n`` observations. Classes are numbered from 0.
    :param weights: How often each row was observed, ``n``.
    :param offset: What is added to the latent value of each row, ``n``: for counts, the logarithm of the exposure.
    :param num_classes: For the multinomial probit. Default: up to the largest label.
    :param dtype: Of the sites. Default: that of real observations, or else torch's.
    :ivar targets: :math:`t`, ``n``; or ``C x n`` with a latent function for each class. ``noise`` is :math:`s`.
    :ivar first_values: Each latent value given its own observation alone, from which a model can start.

    >>> from gpytorch_baker import fit, predict
    >>> from gpytorch_baker.kernels import ClassifierKernel
    >>> from gpytorch_baker.models import NearestNeighborGP
    >>> x = torch.randn(60, 2)
    >>> sites = GaussianSites(BernoulliLikelihood(), x[:, 0] > 0)
    >>> model = fit(NearestNeighborGP(x, sites.targets, sites, ClassifierKernel(x)), num_steps=20)
    >>> predict(model, torch.tensor([[1.0, 0.0]]), num_draws=2).probs.argmax(-1)
    tensor([1])
    """

    targets: Tensor
    first_values: Tensor
    observations: Tensor
    weights: Tensor
    offset: Tensor | None

    def __init__(
        self,
        likelihood: Likelihood,
        train_y: Tensor,
        *,
        weights: Tensor | None = None,
        offset: Tensor | None = None,
        num_classes: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        has_classes = isinstance(likelihood, MultinomialProbitLikelihood)
        if not isinstance(likelihood, Likelihood) or isinstance(likelihood, SoftmaxLikelihood):
            raise TypeError(
                "likelihood must be a GPyTorch likelihood of one latent value, or for several classes a "
                f"MultinomialProbitLikelihood, but got {type(likelihood).__name__}."
            )
        y = check_tensor("train_y", train_y).detach()
        dtype = dtype or (y.dtype if y.is_floating_point() else torch.get_default_dtype())
        weights = torch.ones_like(y, dtype=dtype) if weights is None else check_tensor("weights", weights).to(dtype)
        if y.dim() != 1 or not len(y) or weights.shape != y.shape or not (weights > 0).all():
            raise ValueError("train_y must be a vector, and weights must have a positive value for each of its rows.")
        y = observation_model_type(likelihood).checked_values(likelihood, y.to(dtype), "train_y").to(dtype)
        count = (num_classes or int(y.max()) + 1) if has_classes else 1
        if has_classes and not torch.isin(y, torch.arange(count).to(y)).all():
            raise ValueError(f"train_y must number the classes from 0 to {count - 1}. Recode the labels.")
        if offset is not None and check_tensor("offset", offset).shape != y.shape:
            raise ValueError(f"offset must have a value for each of the {len(y)} rows, not {tuple(offset.shape)}.")
        sites, values = first_sites(likelihood.to(y), y.double(), weights.double(), count, offset)
        super().__init__(torch.ones_like(y))
        del self.noise_covar.noise  # as a buffer, it is part of the state_dict
        self.noise_covar.register_buffer("noise", (1 / sites.precision).squeeze(0).to(y))
        self.register_buffer("targets", (sites.shift / sites.precision).squeeze(0).to(y))
        for name, value in (("first_values", values.squeeze(0).to(y)), ("observations", y), ("weights", weights)):
            self.register_buffer(name, value, persistent=False)
        self.register_buffer("offset", offset, persistent=False)
        self.likelihood = likelihood

    @property
    def has_classes(self) -> bool:
        return isinstance(self.likelihood, (BernoulliLikelihood, MultinomialProbitLikelihood))

    def at(self, rows: Tensor) -> tuple[Evidence, Tensor, Sites]:
        """What ``propagate`` and ``assimilate`` take of these ``m`` rows, in float64."""
        targets, noise = (torch.atleast_2d(part)[:, rows].double() for part in (self.targets, self.noise_covar.noise))
        offset = None if self.offset is None else self.offset[rows]
        evidence = evidence_of(self.likelihood, self.observations[rows].double(), offset)
        return evidence, self.weights[rows].double(), Sites(1 / noise, targets / noise)

    @torch.no_grad()
    def move(self, rows: Tensor, old: Sites, better: Sites) -> None:
        """Go part of the way to ``better`` sites. Of a row that occurs several times, the last result counts."""
        places = torch.arange(len(rows), device=rows.device)
        last = torch.empty_like(self.weights, dtype=torch.long).scatter_reduce_(
            0, rows, places, "amax", include_self=False
        )
        precision, shift = (part[:, last[rows]] for part in map(torch.lerp, old, better, [DAMPING] * 2))
        for table, values in ((self.targets, shift / precision), (self.noise_covar.noise, 1 / precision)):
            torch.atleast_2d(table)[:, rows] = values.to(table)


def regression_targets(model: Any) -> Tensor:
    """An exact GP's ``train_targets``. Sites hold their own, which ``load_state_dict`` and training change."""
    return model.likelihood.targets if isinstance(model.likelihood, GaussianSites) else model.train_targets
