from typing import Any, NamedTuple

import torch
from gpytorch.models.deep_gps import DeepGPLayer
from gpytorch.variational import IndependentMultitaskVariationalStrategy, LMCVariationalStrategy
from torch import Tensor, nn

from .._utils.host import VariationalStrategyBase, without_graphs
from .._utils.upgrades import Upgradable
from ..bridge import Bridge, bridges
from ..bridge.kl_term import KLMarker, add_to_objectives, exclude_from_objective

MULTITASK = (IndependentMultitaskVariationalStrategy, LMCVariationalStrategy)


class StrategyKLTerms(NamedTuple):
    """The two parts of a strategy's KL divergence. ``frequencies`` includes each bridge's ``kl_weight``."""

    inducing: Tensor
    frequencies: Tensor


class StrategyMarker(KLMarker):
    """Tells an ELBO that has the bridges' KL from ``strategy`` to leave out their priors."""

    def __init__(self, strategy: "CopulaKLMixin") -> None:
        self.strategy, self.kl_was_read = strategy, False

    def loss(self, *params: Any) -> float:
        super().loss()
        # GPyTorch's multitask wrappers never ask their base for its KL, so whoever read it there was not the ELBO.
        outer = self.strategy._chain()[-1].variational_strategy
        is_skipped = outer is not self.strategy and isinstance(outer, MULTITASK)
        for bridge in self.strategy._bridges() if self.kl_was_read and not is_skipped else ():
            exclude_from_objective(bridge)
        self.kl_was_read = False
        return 0.0


class CopulaKLMixin(Upgradable, VariationalStrategyBase):
    r"""Adds the KL divergence of every bridge in the model to that of a stock strategy.

    .. math:: KL[q(u) \| p(u)] + \sum_b \mathrm{kl\_weight}_b \, KL[q_b(\omega, \omega') \| p(\omega) p'(\omega')]

    The ELBO then scales both terms by ``beta / num_data``. A batched bridge gives each member its own KL, and a shared
    one counts in each member, as a hyperprior does.

    :param extractor: A module in front of the GP but outside it, whose bridges should count too. The strategy does not
        own it: its parameters and state stay where they are.
    """

    keeps_base_prediction = True
    is_trained = False  # or loaded, since the last start from data

    def __init__(self, *args: Any, extractor: nn.Module | None = None, **kwargs: Any) -> None:
        if extractor is not None and not isinstance(extractor, nn.Module):
            raise TypeError(f"extractor must be a torch.nn.Module, but got {type(extractor).__name__}.")
        super().__init__(*args, **kwargs)
        self._outside = () if extractor is None else (extractor,)
        self._register_marker()
        for name, flag in list(self.named_buffers(recurse=False)):
            if name in ("updated_strategy", "variational_params_initialized"):  # so that AveragedModel can average them
                setattr(self, name, flag.to(torch.get_default_dtype()))

    def _register_marker(self) -> None:
        self._marker = StrategyMarker(self)
        add_to_objectives(self, self._marker)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state, prefix, *args)
        self.is_trained |= any(name.startswith(prefix) for name in state)

    def __getstate__(self) -> dict[str, Any]:
        return without_graphs(self.__dict__)

    def _chain(self) -> list[Any]:
        """This strategy, those that it wraps, and last the GP."""
        chain: list[Any] = [self]
        while isinstance(chain[-1], VariationalStrategyBase):
            chain.append(getattr(chain[-1], "base_variational_strategy", None) or chain[-1].model)
        return chain

    def _bridges(self) -> list[Bridge]:
        *strategies, gp = self._chain()
        outside = [module for strategy in strategies for module in getattr(strategy, "_outside", ())]
        # A deep GP sums its layers' KLs over their widths, which would count a bridge many times. There it is a prior.
        return [] if isinstance(gp, DeepGPLayer) else bridges(gp, *outside)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._marker.kl_was_read = False
        return super().__call__(*args, **kwargs)

    def _sum_over_outputs(self, kl: Tensor) -> Tensor:
        """Reduce one bridge's KL as the stock strategy reduces its own."""
        return kl

    def kl_terms(self) -> StrategyKLTerms:
        """:meth:`kl_divergence`, split into ``inducing`` and ``frequencies``."""
        inducing = super().kl_divergence()
        terms = [self._sum_over_outputs(bridge.kl_weight * bridge.kl_divergence()) for bridge in self._bridges()]
        return StrategyKLTerms(inducing, sum(terms, inducing.new_zeros(())))

    def kl_divergence(self) -> Tensor:
        self._marker.kl_was_read = True
        inducing, frequencies = self.kl_terms()
        if inducing.requires_grad and not self.is_trained:
            inducing.register_hook(lambda _: setattr(self, "is_trained", True))
        return inducing + frequencies
