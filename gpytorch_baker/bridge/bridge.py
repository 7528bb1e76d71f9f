"""A distribution over pairs of frequencies that holds a current draw, and adds its KL to the objective."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .. import settings
from .._utils.checks import check_kl_weight, check_option
from .._utils.host import uncompiled
from .._utils.seeds import generator_for, new_seed
from .._utils.upgrades import Upgradable
from ..copulas import Copula
from ..draws import Draw, RandomModule
from ..draws.sets import using_each
from .distribution import KLTerms, PairDistribution
from .kl_term import add_to_objectives
from .monitor import TrainingMonitor, refuse_unscored_gradient


class Bridge(Upgradable, PairDistribution, RandomModule):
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
    :param prior_correlation: :math:`\rho` in [0, 1). The prior is then :math:`\omega' = \rho \omega + \sqrt{1 - \rho^2}
        \epsilon`, and the formulas above hold for :math:`(\omega, \epsilon)`. Near 1 it gives the classic kernel.

    >>> from gpytorch_baker.copulas import GaussianCopula
    >>> bridge = Bridge((16, 3), posterior="copula", copula=GaussianCopula(0.6))
    >>> bridge().shape
    torch.Size([2, 16, 3])
    >>> round(bridge.kl_divergence().item() / 48, 4)  # -log(1 - 0.36) / 2
    0.2231
    """

    batches_draws = True
    _counters = ("_seed", "_due")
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
        prior_correlation: float = 0.0,
    ) -> None:
        super().__init__()
        self._build(shape, batch_shape, spectrum, copula, posterior, stationary, initial_scale, prior_correlation)
        self.gradient = check_option("gradient", gradient, ["pathwise", "score"])
        self.kl_weight = kl_weight
        self._monitor = TrainingMonitor()
        self._borrowed: Tensor | None = None
        self._draw(new_seed())
        if self.raw_scale is not None or self.raw_copula is not None:
            add_to_objectives(self)

    @property
    def kl_weight(self) -> float:
        return self._kl_weight

    @kl_weight.setter
    def kl_weight(self, value: float) -> None:
        self._kl_weight = check_kl_weight(value)

    @uncompiled  # a graph would take the seed for a constant, and be compiled anew for each draw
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
            draw.register_hook(refuse_unscored_gradient)
        frequencies = self._scaled(self._correlated(draw), prior_scale)
        self.note_training(frequencies)
        if self._borrowed is None and frequencies.requires_grad:
            self.draws_per_step = 1
        if self.is_random and not self.training:
            self.warn_of_single_draw()
        elif self.is_random:
            self._monitor.watch_frequencies(frequencies)
            self.mark_used(frequencies)
        return frequencies

    def draw_set(self, num_draws: int, stream: int = 0) -> Tensor:
        """The noise of ``num_draws`` draws, for :meth:`using`. It changes when the current draw does."""
        self.refresh()
        return self._randn((num_draws, *self.noise.shape))

    def stratified_draws(self, num_draws: int, seed: int) -> Tensor:
        """A Latin hypercube: each entry of the noise falls once into each of ``num_draws`` equally likely intervals."""
        options: Any = {"generator": generator_for(seed), "dtype": torch.float64, "device": "cpu"}
        order, offset = torch.rand(2, num_draws, *self.noise.shape, **options)
        return torch.special.ndtri((order.argsort(0) + offset.clamp(1e-9, 1 - 1e-9)) / num_draws).to(self.noise)

    @contextmanager
    def using(self, noise: Tensor) -> Iterator[None]:
        """Within a block, make the draw from ``noise``, which may have extra leading dimensions."""
        outer, self._borrowed = self._borrowed, noise
        try:
            yield
        finally:
            self._borrowed = outer

    def set_draw(self, draw: Draw | Tensor) -> None:
        if isinstance(draw, Tensor):
            self.noise, self._borrowed = draw, None
        else:
            self._draw(draw.seed)

    def kl_terms(self) -> KLTerms:
        terms = super().kl_terms()
        self._monitor.watch_kl(self, terms.marginals if terms.marginals.requires_grad else terms.copula)
        return terms

    def kl_divergence(self) -> Tensor:
        kl = super().kl_divergence()
        if self._is_gaussian_pair:  # any other comes from kl_terms
            self._monitor.watch_kl(self, kl)
        return kl

    def refresh(self) -> None:
        """In training mode, replace a draw that an optimizer step has ended."""
        if self._due and self.training and settings.auto_redraw.on():
            self._draw(self._seed + 1)

    def redraw(self, seed: int, index: int | None = None) -> None:
        self._monitor.check_kl_is_used(self)
        self._draw(seed)

    def end_draw(self) -> None:
        self.refresh()  # under nn.DataParallel only the replicas have made this draw
        self._due = True
        self._monitor.check_kl_is_used(self)

    def _draw(self, seed: int) -> None:
        self._seed, self._due, self._monitor.gradients = seed, False, 0
        if self.is_random and not self.noise.is_meta:
            with torch.inference_mode(False):
                self.noise = self._randn(self.noise.shape)  # rebound, as a backward pass may be pending

    def _randn(self, shape: Sequence[int]) -> Tensor:
        """Drawn in float32 on the CPU, so that a seed means the same in every dtype and on every device."""
        return torch.randn(shape, generator=generator_for(self._seed), dtype=torch.float32, device="cpu").to(self.noise)

    def collapse(self) -> None:
        """In a copy to predict with, replace learned marginals by their medians, so that nothing is random."""
        if self.posterior == "full":
            self.posterior = "point"

    def extra_repr(self) -> str:
        return f"{tuple(self.shape)}, {self._options()}, kl_weight={self.kl_weight}"


def bridges(*modules: nn.Module) -> list[Bridge]:
    """The distinct bridges in ``modules``."""
    return list(dict.fromkeys(part for module in modules for part in module.modules() if isinstance(part, Bridge)))


def at_medians(module: nn.Module) -> AbstractContextManager[None]:
    """Within a block, put every bridge in ``module`` at the medians of its marginals."""
    found = bridges(module)
    return using_each(found, [torch.zeros_like(bridge.noise) for bridge in found])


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
