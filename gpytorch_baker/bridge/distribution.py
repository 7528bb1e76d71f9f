"""The variational distribution of a bridge: its parameters, samples, density and KL divergence."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import gpytorch
import torch
from torch import Tensor, nn

from .._utils.checks import check_option
from .._utils.host import is_transformed
from ..copulas import FAMILIES, Copula, GaussianCopula, IndependenceCopula
from ..spectra import radial_scales, spectrum_pair
from . import gaussian_pair

POSTERIORS = ("full", "copula", "point", "prior")


class KLTerms(NamedTuple):
    """The two parts of a bridge's KL divergence, each of shape ``batch_shape``."""

    marginals: Tensor
    copula: Tensor


class PairDistribution(gpytorch.Module):
    r""":math:`q(\omega, \omega')` as a function of standard Normal ``noise``. ``Bridge`` describes the arguments."""

    loc: Tensor | None
    raw_scale: Tensor | None
    raw_copula: Tensor | None
    radial: Tensor | None
    noise: Tensor
    prior_correlation = 0.0

    def _build(
        self,
        shape: Sequence[int],
        batch_shape: Sequence[int],
        spectrum: str | Sequence[str],
        copula: str | type[Copula] | Copula,
        posterior: str,
        stationary: bool,
        initial_scale: float,
        prior_correlation: float,
    ) -> None:
        if not isinstance(stationary, bool):
            raise TypeError(f"stationary must be True or False, but got {stationary!r}.")
        if not 0 < initial_scale <= 1:
            raise ValueError(f"initial_scale must lie in (0, 1], but got {initial_scale}.")
        self.shape = torch.Size(shape)
        self.spectrum = spectrum_pair(spectrum)
        if stationary and self.spectrum[0] != self.spectrum[1]:
            raise ValueError("stationary=True ties the two frequencies, so they have one spectrum. Give one name.")
        self.posterior = check_option("posterior", posterior, POSTERIORS)
        self.stationary = stationary
        if not 0 <= prior_correlation < 1:
            raise ValueError(
                f"prior_correlation must lie in [0, 1), but got {prior_correlation}. For 1, use stationary=True."
            )
        if prior_correlation and (stationary or posterior == "point" or self.spectrum[0] != self.spectrum[1]):
            raise ValueError(
                "prior_correlation needs two random frequencies of one spectrum. Leave it out with stationary=True, "
                "posterior='point' or two spectra."
            )
        self.prior_correlation = float(prior_correlation)

        full_shape = (*batch_shape, 1 if stationary else 2, *shape)
        self._register("loc", torch.randn(full_shape) if posterior in ("full", "point") else None)
        self._register("raw_scale", torch.full(full_shape, math.log(initial_scale)) if posterior == "full" else None)
        if self.loc is not None and posterior == "full":
            self.loc.data.mul_(math.sqrt(1 - initial_scale**2))
        self._register_copula(copula, (*batch_shape, *shape))
        radial = None
        if self.spectrum != ("rbf", "rbf"):
            count = 1 if stationary or prior_correlation else 2  # correlated frequencies share their radial scale
            radial = torch.stack([radial_scales(name, shape) for name in self.spectrum[:count]])
            radial = radial.expand(full_shape).clone()
        self.register_buffer("radial", radial)
        self.register_buffer("noise", torch.zeros(full_shape), persistent=self.is_random)

    @property
    def is_random(self) -> bool:
        return self.posterior != "point"

    def _register(self, name: str, value: Tensor | None) -> None:
        if value is not None and self.posterior == "prior":
            self.register_buffer(name, value)
        else:
            self.register_parameter(name, None if value is None else nn.Parameter(value))

    def _register_copula(self, copula: str | type[Copula] | Copula, shape: tuple[int, ...]) -> None:
        start = copula if isinstance(copula, Copula) else None
        if isinstance(copula, Copula):
            self.family = type(copula)
        elif isinstance(copula, type) and issubclass(copula, Copula):
            self.family = copula
        else:
            self.family = FAMILIES[check_option("copula", copula, FAMILIES)]
        is_coupled = not self.stationary and self.posterior != "point"
        if start is not None and self.family is not IndependenceCopula and not is_coupled:
            raise ValueError("With stationary=True or posterior='point' there is no copula to start. Leave copula out.")
        if not is_coupled or (self.posterior == "prior" and start is None):
            self.family = IndependenceCopula
        if self.family is IndependenceCopula:
            self._register("raw_copula", None)
            return

        raw = torch.zeros(()) if start is None else start.to_raw().detach()
        try:
            self._register("raw_copula", torch.empty(shape).copy_(raw))
        except RuntimeError as error:
            raise ValueError(f"The copula's parameter has shape {tuple(raw.shape)}; give it () or {shape}.") from error
        if self.raw_scale is not None:
            self.raw_scale.data.sub_(self._log_scale().data - self.raw_scale.data)

    @property
    def pair_dim(self) -> int:
        """The dimension that holds the two frequencies of a pair (one, if they are tied)."""
        return -len(self.shape) - 1

    @property
    def batch_shape(self) -> torch.Size:
        return self.noise.shape[: self.pair_dim]

    @property
    def copula(self) -> Copula:
        """The current copulas, with batch shape ``batch_shape x shape``."""
        return IndependenceCopula() if self.raw_copula is None else self.family.from_raw(self.raw_copula)

    @property
    def scale(self) -> Tensor:
        """:math:`s`, before the radial scale: ``batch_shape x 2 x shape``."""
        if self.raw_scale is None:
            return torch.full_like(self.noise, float(self.posterior != "point"))
        return self._log_scale().exp()

    @property
    def _is_gaussian_pair(self) -> bool:
        """Whether the parameters are those of a Cholesky factor; see ``gaussian_pair``."""
        return self.family is GaussianCopula and self.posterior == "full"

    def _log_scale(self) -> Tensor:
        assert self.raw_scale is not None
        if not self._is_gaussian_pair:
            return self.raw_scale
        first, second = self.raw_scale.unbind(self.pair_dim)
        return torch.stack([first, second + self.copula.mutual_information()], self.pair_dim)

    def _transform(self, noise: Tensor) -> Tensor:
        if self._is_gaussian_pair and not is_transformed():
            return gaussian_pair.draw(self.loc, self.raw_scale, self.raw_copula, noise, self.pair_dim)
        return self._plain_transform(noise)

    def _plain_transform(self, noise: Tensor) -> Tensor:
        if self.posterior == "point":
            assert self.loc is not None
            return self.loc.expand_as(noise)
        if self.raw_copula is not None:
            first, second = noise.unbind(self.pair_dim)
            noise = torch.stack([first, self.copula.couple(first, second)], self.pair_dim)
        return noise if self.loc is None else torch.addcmul(self.loc, self.scale, noise)

    def _correlated(self, values: Tensor) -> Tensor:
        r"""Map :math:`(\omega, \epsilon)` to :math:`(\omega, \omega')`; see ``prior_correlation``."""
        if not (rho := self.prior_correlation):
            return values
        first, second = values.unbind(self.pair_dim)
        return torch.stack([first, rho * first + math.sqrt(1 - rho**2) * second], self.pair_dim)

    def _scaled(self, values: Tensor, prior_scale: Tensor | float | None = 1.0) -> Tensor:
        values = values if self.radial is None else values * self.radial
        return values if prior_scale is None else values * prior_scale

    def sample(self, num_samples: int) -> Tensor:
        """Fresh samples, ``num_samples x batch_shape x 2 x shape``. The current draw stays."""
        noise = torch.randn_like(self.noise.expand(num_samples, *self.noise.shape))
        return self._scaled(self._correlated(self._transform(noise)))

    def log_prob_of(self, noise: Tensor) -> Tensor:
        r""":math:`\log q` of the draws made from ``noise``, which count as constants. Shape: ``... x batch_shape``."""
        copula = self.copula
        if not copula.has_fixed_support():
            raise ValueError(
                f"The support of this {self.family.__name__} moves with its parameter, so the score-function gradient "
                "would be biased. Use gradient='pathwise', or another copula."
            )
        draws, scale = self._transform(noise).detach(), self.scale
        scores = draws if self.loc is None else (draws - self.loc) / scale
        log_prob = -(0.5 * scores.square() + scale.log() + 0.5 * math.log(2 * math.pi)).sum(self.pair_dim)
        if self.raw_copula is not None:
            log_prob = log_prob + copula.log_prob_scores(*scores.unbind(self.pair_dim))
        return log_prob.flatten(self.pair_dim + 1).sum(-1)

    def kl_terms(self) -> KLTerms:
        """The KL divergence from the prior, split into the marginals' part and the copulas', before ``kl_weight``."""
        marginals = copula = self.noise.new_zeros(self.batch_shape)
        if self.loc is not None and self.raw_scale is not None:
            log_variance = 2 * self._log_scale()
            marginals = 0.5 * (self.loc.square() + log_variance.expm1() - log_variance).flatten(self.pair_dim).sum(-1)
        if self.raw_copula is not None:
            copula = self.copula.mutual_information().flatten(self.pair_dim + 1).sum(-1)
        return KLTerms(marginals, copula)

    def kl_divergence(self) -> Tensor:
        """The KL divergence from the prior, before ``kl_weight``. Shape: ``batch_shape``."""
        if self._is_gaussian_pair and not is_transformed():
            return gaussian_pair.KL.apply(self.loc, self.raw_scale, self.raw_copula, self.pair_dim)
        marginals, copula = self.kl_terms()
        return marginals + copula

    def concentrate(self, count: int, scale: float) -> None:
        """Start the first ``count`` pairs at the centre of their prior, with this ``scale``."""
        assert self.loc is not None and self.raw_scale is not None
        self.loc.data.narrow(self.pair_dim + 1, 0, count).zero_()
        self.raw_scale.data.narrow(self.pair_dim + 1, 0, count).fill_(math.log(scale))

    def _options(self) -> str:
        spectrum = " and ".join(dict.fromkeys(self.spectrum))
        options = f"{spectrum}, {self.family.__name__}, posterior={self.posterior}, stationary={self.stationary}"
        return f"{options}, prior_correlation={self.prior_correlation}" if self.prior_correlation else options
