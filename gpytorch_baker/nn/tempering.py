"""The default KL weight of a network, and the warning when too high a weight has collapsed its posterior."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._utils.checks import check_count
from ..bridge import Bridge, bridges
from ..draws import clock

KL_BUDGET = 3.0
MAX_KL_WEIGHT = 0.1
COLLAPSED_SHARE = 0.1
STEPS_PER_CHECK = 50


class LayerBridge(Bridge):
    """The bridge of a layer. It knows whether its ``kl_weight`` was chosen, and warns if training collapses it."""

    def __init__(self, shape: Sequence[int], *, kl_weight: float | None = None, **options: Any) -> None:
        super().__init__(shape, **options)
        self.has_default_weight = True
        if kl_weight is not None:
            self.kl_weight = kl_weight
        self.units = ""
        self._steps = 0

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "kl_weight":
            self.has_default_weight = False

    def signal_share(self) -> float:
        r"""The largest :math:`\|\mu\|^2 / (\|\mu\|^2 + \|s\|^2)` of any unit: 1 for a point, and 0 at the prior."""
        if self.loc is None:
            return 0.0
        with torch.no_grad():
            squares, variances = self._correlated(self.loc).square(), self.scale.square()
            if rho := self.prior_correlation:  # the variances of both frequencies, without the copula's part
                first, second = variances.unbind(self.pair_dim)
                variances = torch.stack([first, torch.lerp(second, first, rho**2)], self.pair_dim)
            signal, noise = (
                part.sum(self.pair_dim).flatten(self.pair_dim + 2).sum(-1) for part in (squares, variances)
            )
            return (signal / (signal + noise)).max().item()

    def end_draw(self) -> None:
        super().end_draw()
        self._steps += 1
        is_due = self._steps % STEPS_PER_CHECK == 0 and self.posterior == "full" and "collapse" not in self._warned
        if is_due and self.signal_share() < COLLAPSED_SHARE:
            self.warn_once(
                "collapse",
                "The posterior of a BaKer layer has collapsed onto its prior: its frequencies are noise, so the "
                "network has lost what it learned. Train again with a smaller kl_weight (in front of a GP, call "
                "gpytorch_baker.nn.temper(model, num_data) first).",
                clock.in_use(),
            )

    def _options(self) -> str:
        return f"{super()._options()}, {self.units}"


def default_kl_weight(model: nn.Module, num_data: int) -> float:
    """The weight of :func:`temper`, or 1 if every layer of ``model`` has been given a weight of its own."""
    layers = _bridges_with_kl(model)
    return _tempered_weight(layers, num_data) if any(bridge.has_default_weight for bridge in layers) else 1.0


def temper(model: nn.Module, num_data: int) -> float:
    r"""Give every BaKer layer in ``model`` a ``kl_weight`` that will not collapse it, and return that weight.

    .. math:: \lambda = \min(0.1, 3 n / P)

    for :math:`n` training points and :math:`P` random frequencies. At the optimum each frequency's noise costs up to
    :math:`\lambda / 2` nats of log likelihood, so the cost per point has one bound for networks of any size. The cap
    is there because a weight above 0.1 underfits even on many rows.

    ``NetworkELBO`` uses the same weight by default. Call this for layers that are trained under a GP's objective.

    >>> from gpytorch_baker.nn import BaKerLinear
    >>> temper(BaKerLinear(100, 100), num_data=200)
    0.03
    """
    layers = _bridges_with_kl(model)
    weight = _tempered_weight(layers, num_data)
    for bridge in layers:
        bridge.kl_weight = weight
    return weight


def _bridges_with_kl(model: nn.Module) -> list[LayerBridge]:
    return [b for b in bridges(model) if isinstance(b, LayerBridge) and b.posterior in ("full", "copula")]


def _tempered_weight(layers: list[LayerBridge], num_data: int) -> float:
    size = sum(bridge.shape.numel() * (1 if bridge.stationary else 2) for bridge in layers)
    return min(MAX_KL_WEIGHT, KL_BUDGET * check_count("num_data", num_data) / max(size, 1))
