from typing import Any, NamedTuple

from gpytorch.models.deep_gps import DeepGPLayer
from torch import Tensor, nn

from .._host import VariationalStrategyBase
from ..bridge import Bridge, bridges


class StrategyKLTerms(NamedTuple):
    """The two parts of a strategy's KL divergence. ``frequencies`` includes each bridge's ``kl_weight``."""

    inducing: Tensor
    frequencies: Tensor


class CopulaKLMixin(VariationalStrategyBase):
    r"""Adds the KL divergence of every bridge in the model to that of a stock strategy.

    .. math:: KL[q(u) \| p(u)] + \sum_b \mathrm{kl\_weight}_b \, KL[q_b(\omega, \omega') \| p(\omega) p'(\omega')]

    The ELBO then scales both terms by ``beta / num_data``. A batched bridge gives each member its own KL, and a shared
    one counts in each member, as a hyperprior does.

    :param extractor: A module in front of the GP but outside it, whose bridges should count too. The strategy does not
        own it: its parameters and state stay where they are.
    """

    def __init__(self, *args: Any, extractor: nn.Module | None = None, **kwargs: Any) -> None:
        if extractor is not None and not isinstance(extractor, nn.Module):
            raise TypeError(f"extractor must be a torch.nn.Module, but got {type(extractor).__name__}.")
        super().__init__(*args, **kwargs)
        self._outside = () if extractor is None else (extractor,)

    def _bridges(self) -> list[Bridge]:
        owner: Any = self
        outside: list[nn.Module] = []
        while isinstance(owner, VariationalStrategyBase):
            outside += getattr(owner, "_outside", ())
            owner = getattr(owner, "base_variational_strategy", None) or owner.model
        # A deep GP sums its layers' KLs over their widths, which would count a bridge many times. It pays as a prior.
        return [] if isinstance(owner, DeepGPLayer) else bridges(owner, *outside)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for bridge in self._bridges():
            bridge.mark_kl_paid(False)  # whoever read the KL last was not the objective of this output
        return super().__call__(*args, **kwargs)

    def _sum_over_outputs(self, kl: Tensor) -> Tensor:
        """Reduce one bridge's KL as the stock strategy reduces its own."""
        return kl

    def kl_terms(self) -> StrategyKLTerms:
        """:meth:`kl_divergence`, split into ``inducing`` and ``frequencies``."""
        return self._kl_terms(self._bridges())

    def _kl_terms(self, counted: list[Bridge]) -> StrategyKLTerms:
        inducing = super().kl_divergence()
        terms = [self._sum_over_outputs(bridge.kl_weight * bridge.kl_divergence()) for bridge in counted]
        return StrategyKLTerms(inducing, sum(terms, inducing.new_zeros(())))

    def kl_divergence(self) -> Tensor:
        counted = self._bridges()
        inducing, frequencies = self._kl_terms(counted)
        for bridge in counted:
            bridge.mark_kl_paid()
        return inducing + frequencies
