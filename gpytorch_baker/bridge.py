"""The prior-posterior bridge of BaKer-Nets: a variational distribution over pairs of frequencies."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor, nn

from . import _gaussian_pair, draws, settings
from ._checks import check_kl_weight, check_option
from ._ledger import Ledger, Penalty
from .copulas import FAMILIES, Copula, GaussianCopula, IndependenceCopula
from .spectra import radial_scales, spectrum_pair

POSTERIORS = ("full", "copula", "point", "prior")
_MAX_EVALUATIONS_PER_DRAW = 100


class KLTerms(NamedTuple):
    """The two parts of a bridge's KL divergence, each of shape ``batch_shape``."""

    marginals: Tensor
    copula: Tensor


class Bridge(draws.RandomModule, gpytorch.Module):
    r"""A distribution :math:`q(\omega, \omega')` for each entry of a weight tensor, with one current draw.

    .. math:: \omega = \mu + s z, \qquad \omega' = \mu' + s' z', \qquad (\Phi(z), \Phi(z')) \sim c_\theta

    Frequencies are in units of the prior's scale (see :mod:`~gpytorch_baker.spectra`), so the prior is two independent
    standard Normals, and

    .. math:: KL(q \| p\, p') = KL(q_\omega \| p) + KL(q_{\omega'} \| p') + I(c_\theta).

    The KL adds itself to GPyTorch's objectives. In training mode the draw changes after each optimizer step. Draws come
    from a seed of the bridge's own, which is saved with it.

    :param shape: The shape of the weight tensor, frequencies first.
    :param batch_shape: The shape of a batch of independent bridges.
    :param spectrum: The classic kernel whose spectrum is the prior, or one for each marginal.
    :param copula: A family's name or class, or an instance to start from.
    :param posterior: ``"full"`` learns locations, scales and copulas; ``"copula"`` keeps the marginals at the prior;
        ``"point"`` learns the frequencies themselves, with no draws and no KL; ``"prior"`` learns nothing.
    :param stationary: Tie :math:`\omega'` to :math:`\omega`.
    :param gradient: ``"pathwise"``, or ``"score"``, which needs :class:`~gpytorch_baker.mlls.MonteCarloObjective`.
    :param kl_weight: The factor on the KL in an objective. 1 gives the ELBO.
    :param initial_scale: Where :math:`s` starts, in (0, 1]. The locations start at random with variance
        :math:`1 - s^2`, so that together the frequencies follow the prior.

    >>> bridge = Bridge((16, 3), posterior="copula", copula=GaussianCopula(0.6))
    >>> bridge().shape
    torch.Size([2, 16, 3])
    >>> round(bridge.kl_divergence().item() / 48, 4)  # -log(1 - 0.36) / 2
    0.2231
    """

    _counters = ("_seed", "_due")
    loc: Tensor | None
    raw_scale: Tensor | None
    raw_copula: Tensor | None
    radial: Tensor | None
    noise: Tensor
    _kl_weight: float

    def __init__(
        self,
        shape: Sequence[int],
        *,
        batch_shape: Sequence[int] = (),
        spectrum: str | Sequence[str] = "rbf",
        copula: str | type[Copula] | Copula = "gaussian",
        posterior: str = "full",
        stationary: bool = False,
        gradient: str = "pathwise",
        kl_weight: float = 1.0,
        initial_scale: float = 0.3,
    ) -> None:
        super().__init__()
        if not isinstance(stationary, bool):
            raise TypeError(f"stationary must be True or False, but got {stationary!r}.")
        if not 0 < initial_scale <= 1:
            raise ValueError(f"initial_scale must lie in (0, 1], but got {initial_scale}.")
        self.shape = torch.Size(shape)
        self.spectrum = spectrum_pair(spectrum)
        if stationary and self.spectrum[0] != self.spectrum[1]:
            raise ValueError("stationary=True ties the two frequencies, so they have one spectrum. Give one name.")
        self.gradient = check_option("gradient", gradient, ["pathwise", "score"])
        self.posterior = check_option("posterior", posterior, POSTERIORS)
        self.stationary = stationary
        self.kl_weight = kl_weight
        self._ledger = Ledger()
        self._due = self._trained = self._kl_is_read = False
        self._evaluations = 0.0
        self._borrowed: Tensor | None = None
        self._draws_per_step = 1

        full_shape = (*batch_shape, 1 if stationary else 2, *shape)
        self._register("loc", torch.randn(full_shape) if posterior in ("full", "point") else None)
        self._register("raw_scale", torch.full(full_shape, math.log(initial_scale)) if posterior == "full" else None)
        if self.loc is not None and posterior == "full":
            self.loc.data.mul_(math.sqrt(1 - initial_scale**2))
        self._register_copula(copula, (*batch_shape, *shape))
        radial = None
        if self.spectrum != ("rbf", "rbf"):
            radial = torch.stack([radial_scales(name, shape) for name in self.spectrum[: 2 - stationary]])
            radial = radial.expand(full_shape).clone()
        self.register_buffer("radial", radial)
        self.register_buffer("noise", torch.zeros(full_shape), persistent=self.is_random)
        self._draw(draws.new_seed())

        if self.raw_scale is not None or self.raw_copula is not None:
            _charge_objectives(self)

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
    def kl_weight(self) -> float:
        return self._kl_weight

    @kl_weight.setter
    def kl_weight(self, value: float) -> None:
        self._kl_weight = check_kl_weight(value)

    @property
    def is_random(self) -> bool:
        return self.posterior != "point"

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
        """Whether the parameters are those of a Cholesky factor; see ``_gaussian_pair``."""
        return self.family is GaussianCopula and self.posterior == "full"

    def _log_scale(self) -> Tensor:
        assert self.raw_scale is not None
        if not self._is_gaussian_pair:
            return self.raw_scale
        first, second = self.raw_scale.unbind(self.pair_dim)
        return torch.stack([first, second + self.copula.mutual_information()], self.pair_dim)

    def _transform(self, noise: Tensor) -> Tensor:
        if self._is_gaussian_pair:
            return _gaussian_pair.draw(self.loc, self.raw_scale, self.raw_copula, noise, self.pair_dim)
        return self._plain_transform(noise)

    def _plain_transform(self, noise: Tensor) -> Tensor:
        if self.posterior == "point":
            assert self.loc is not None
            return self.loc.expand_as(noise)
        if self.raw_copula is not None:
            first, second = noise.unbind(self.pair_dim)
            noise = torch.stack([first, self.copula.couple(first, second)], self.pair_dim)
        return noise if self.loc is None else torch.addcmul(self.loc, self.scale, noise)

    def _scaled(self, values: Tensor, prior_scale: Tensor | float | None = 1.0) -> Tensor:
        values = values if self.radial is None else values * self.radial
        return values if prior_scale is None else values * prior_scale

    def sample(self, num_samples: int) -> Tensor:
        """Fresh samples, ``num_samples x batch_shape x 2 x shape``. The current draw stays."""
        return self._scaled(self._transform(torch.randn_like(self.noise.expand(num_samples, *self.noise.shape))))

    def forward(self, prior_scale: Tensor | float | None = 1.0) -> Tensor:
        """The current draw times ``prior_scale``: ``batch_shape x 2 x shape``, with 1 for 2 if stationary.

        ``None`` saves the product, so the result may share its memory with the bridge.
        """
        self.refresh()
        is_scored = self.gradient == "score" and self.is_random and self.training
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_scored):
            draw = self._transform(self.noise if self._borrowed is None else self._borrowed)
        if is_scored and self._borrowed is None and any(parameter.requires_grad for parameter in self.parameters()):
            draw = draw.detach().requires_grad_()
            draw.register_hook(_refuse_unscored_gradient)
        frequencies = self._scaled(draw, prior_scale)
        if self.is_random and not self.training:
            self.warn_of_single_draw()
        elif self.is_random and frequencies.requires_grad:
            frequencies.register_hook(self._on_gradient)
        elif self.is_random and torch.is_grad_enabled():
            self.spend()  # no backward pass will come here
        return frequencies

    def draw_set(self, num_draws: int) -> Tensor:
        """The noise of ``num_draws`` draws, for :meth:`using`. It changes when the current draw does."""
        self.refresh()
        self._draws_per_step = num_draws
        return self._randn((num_draws, *self.noise.shape))

    @contextmanager
    def using(self, noise: Tensor) -> Iterator[None]:
        """Within a block, make the draw from ``noise``, which may have extra leading dimensions."""
        self._borrowed = noise
        try:
            yield
        finally:
            self._borrowed = None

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
        self._watch_kl(marginals if marginals.requires_grad else copula)
        return KLTerms(marginals, copula)

    def kl_divergence(self) -> Tensor:
        """The KL divergence from the prior, before ``kl_weight``. Shape: ``batch_shape``."""
        if self._is_gaussian_pair:
            return self._watch_kl(_gaussian_pair.KL.apply(self.loc, self.raw_scale, self.raw_copula, self.pair_dim))
        marginals, copula = self.kl_terms()
        return marginals + copula

    def _watch_kl(self, kl: Tensor) -> Tensor:
        if kl.requires_grad:
            kl.register_hook(self._on_kl_gradient)
        return kl

    def concentrate(self, count: int, scale: float) -> None:
        """Start the first ``count`` pairs at the centre of their prior, with this ``scale``."""
        assert self.loc is not None and self.raw_scale is not None
        self.loc.data.narrow(self.pair_dim + 1, 0, count).zero_()
        self.raw_scale.data.narrow(self.pair_dim + 1, 0, count).fill_(math.log(scale))

    def mark_kl_paid(self, paid: bool = True) -> None:
        """Keep the KL out of the objective that is being evaluated, because the caller adds it."""
        self._ledger.paid = paid

    def refresh(self) -> None:
        """In training mode, replace a draw that an optimizer step has ended."""
        if self._due and self.training and settings.auto_redraw.on():
            self._draw(self._seed + 1)

    def redraw(self, seed: int, index: int | None = None) -> None:
        self._warn_of_unread_kl()
        self._draw(seed)

    def end_draw(self) -> None:
        self._due = True
        self._warn_of_unread_kl()

    def _draw(self, seed: int) -> None:
        self._seed, self._due, self._evaluations = seed, False, 0
        self.mark_kl_paid(False)
        if self.is_random and not self.noise.is_meta:
            with torch.inference_mode(False):
                self.noise = self._randn(self.noise.shape)  # rebound, as a backward pass may be pending

    def _randn(self, shape: Sequence[int]) -> Tensor:
        """Drawn in float32, so that a seed means the same in every dtype."""
        generator = torch.Generator(self.noise.device).manual_seed(self._seed)
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=self.noise.device).to(self.noise)

    def _on_gradient(self, _: Tensor) -> None:
        self._trained = True
        self.spend()

    def _on_kl_gradient(self, _: Tensor) -> None:
        self._kl_is_read = True
        self._evaluations += self.is_random / self._draws_per_step
        if self._evaluations > _MAX_EVALUATIONS_PER_DRAW and self._trained and settings.auto_redraw.on():
            self.warn_once(
                "one draw",
                f"One draw of the frequencies has been used for over {_MAX_EVALUATIONS_PER_DRAW} gradients, and a fit "
                "to one draw does not carry over to others. Use a torch.optim optimizer (in BoTorch: "
                "see fit_over_draws), or call gpytorch_baker.redraw(model) after each update.",
            )

    def _warn_of_unread_kl(self) -> None:
        if self._held or self._kl_is_read or not (self._trained and self.kl_weight):
            return
        if self.posterior != "point" and any(parameter.requires_grad for parameter in self.parameters()):
            self.warn_once(
                "unread KL",
                "Random frequencies are being trained, but their KL divergence is not in the loss, so they will "
                "overfit. Put their module inside the model that the objective was given, name it to the strategy "
                "with extractor=, or add gpytorch_baker.kl_divergence(module) / num_data to the loss.",
                draws._spent,
            )

    def _options(self) -> str:
        spectrum = " and ".join(dict.fromkeys(self.spectrum))
        return f"{spectrum}, {self.family.__name__}, posterior={self.posterior}, stationary={self.stationary}"

    def extra_repr(self) -> str:
        return f"{tuple(self.shape)}, {self._options()}, kl_weight={self.kl_weight}"


def _refuse_unscored_gradient(_: Tensor) -> None:
    raise RuntimeError(
        "gradient='score' needs the value of the objective, which a plain backward pass does not see. Train with "
        "loss = -gpytorch_baker.mlls.MonteCarloObjective(mll, num_draws=8)(x, y), or use gradient='pathwise'."
    )


def _charge_objectives(bridge: gpytorch.Module) -> None:
    bridge.register_added_loss_term("ledger")
    bridge.update_added_loss_term("ledger", bridge._ledger)
    bridge.register_prior("kl_prior", Penalty(), _owed_kl, _ignore_sample)


def _owed_kl(bridge: Bridge) -> Tensor:
    if bridge._ledger.settle():
        return bridge.kl_weight * bridge.kl_divergence()
    return bridge.noise.new_zeros(bridge.batch_shape)


def _ignore_sample(bridge: Bridge, value: Any) -> None:
    """BoTorch restarts a fit by setting each prior's target to a sample, and raises if it cannot."""


def bridges(*modules: nn.Module) -> list[Bridge]:
    """The distinct bridges in ``modules``."""
    return list(dict.fromkeys(part for module in modules for part in module.modules() if isinstance(part, Bridge)))


def kl_divergence(model: nn.Module) -> Tensor:
    """The sum of ``kl_weight`` times the KL divergence over the distinct bridges in ``model``, as a scalar.

    GPyTorch's objectives already include this for the model that they were given. Add it, divided by the number of
    training points, to a loss of your own.

    >>> from gpytorch_baker.kernels import BaKerKernel
    >>> kernel = BaKerKernel(2, kl_weight=0.5)
    >>> torch.allclose(kl_divergence(kernel + kernel), 0.5 * kernel.kl_divergence())
    True
    """
    terms = [bridge.kl_weight * bridge.kl_divergence().sum() for bridge in bridges(model)]
    return torch.stack(terms).sum() if terms else next(model.parameters(), torch.zeros(())).new_zeros(())
