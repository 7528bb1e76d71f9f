"""Warnings about training that runs, but fits the frequencies wrongly. Nothing here changes a result."""

from typing import Any

from torch import Tensor

from .. import settings
from ..draws import clock

MAX_GRADIENTS_PER_DRAW = 100


class TrainingMonitor:
    """Watches the gradients that pass through one bridge."""

    def __init__(self) -> None:
        self.is_trained = self.kl_is_used = False
        self.gradients = 0.0  # under the current draw

    def watch_frequencies(self, frequencies: Tensor) -> None:
        if frequencies.requires_grad and not self.is_trained:
            frequencies.register_hook(lambda _: setattr(self, "is_trained", True))

    def watch_kl(self, bridge: Any, kl: Tensor) -> None:
        if kl.requires_grad:
            kl.register_hook(lambda _: self._count_gradient(bridge))

    def _count_gradient(self, bridge: Any) -> None:
        self.kl_is_used = True
        if bridge.is_random and bridge.draws_per_step < clock.MIN_FIXED_DRAWS:
            self.gradients += 1 / bridge.draws_per_step
        if self.gradients > MAX_GRADIENTS_PER_DRAW and self.is_trained and settings.auto_redraw.on():
            bridge.warn_once(
                "one draw",
                f"One draw of the frequencies has been used for over {MAX_GRADIENTS_PER_DRAW} gradients, and a fit "
                "to one draw does not carry over to others. Use a torch.optim optimizer (in BoTorch: "
                "see fit_over_draws), or call gpytorch_baker.redraw(model) after each update.",
            )

    def check_kl_is_used(self, bridge: Any) -> None:
        if bridge._held or self.kl_is_used or not (self.is_trained and bridge.kl_weight):
            return
        if bridge.posterior != "point" and any(parameter.requires_grad for parameter in bridge.parameters()):
            bridge.warn_once(
                "unread KL",
                "Random frequencies are being trained, but their KL divergence is not in the loss, so they will "
                "overfit. Put their module inside the model that the objective was given, name it to the strategy "
                "with extractor=, or add gpytorch_baker.kl_divergence(module) / num_data to the loss.",
                clock.in_use(),
            )


def refuse_unscored_gradient(_: Tensor) -> None:
    raise RuntimeError(
        "gradient='score' needs the value of the objective, which a plain backward pass does not see. Train with "
        "loss = -gpytorch_baker.mlls.MonteCarloObjective(mll, num_draws=8)(x, y), or use gradient='pathwise'."
    )
