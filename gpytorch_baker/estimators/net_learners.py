"""Models with a network in them. Both can overfit, so held-out rows tell them when to stop."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

from .._ledger import log_prior
from ..models import DKLBN
from ..nn import collect_statistics
from ..nn.tempering import default_kl_weight
from .learner import Learner
from .rows import Rows

HEAD_RATE = 0.02  # for the few parameters that must travel far: a likelihood's, and a GP's
WEIGHT_DECAY = 0.01


class Network(Learner):
    """A BaKer-Net's ELBO, under one draw for each step."""

    learning_rate = 0.02
    batch_size = 256
    period = 50
    patience = 4
    max_steps = max_final_steps = 4000
    final_share = 1.0
    overfits = True

    def __init__(self, model: nn.Module, likelihood: Likelihood, num_data: int) -> None:
        super().__init__(model, likelihood)
        self._bearable = default_kl_weight(model, num_data)

    def kl_weights(self) -> Sequence[float]:
        return [self._bearable * factor for factor in super().kl_weights()]

    def optimizers(self, num_data: float) -> list[Optimizer]:
        groups = [{"params": self.model.parameters()}, {"params": self.likelihood.parameters(), "lr": HEAD_RATE}]
        return [torch.optim.Adam(groups, self.learning_rate, betas=(0.9, 0.99), fused=True)]


class DeepKernel(Learner):
    """DKL-BN's ELBO. The KL weight is its ``beta``."""

    model: DKLBN
    period = 50
    patience = 4
    max_steps = 4000
    overfits = True
    final_rate = 0.5  # nothing but the stop keeps it from overfitting
    beta = 1.0

    def __init__(self, model: DKLBN, likelihood: Likelihood, rows: Rows, learning_rate: float) -> None:
        super().__init__(model, likelihood)
        self.learning_rate, self.judging_draws = learning_rate, 24 if rows.x.dim() == 2 else 8
        self.batch_size = min(256 if rows.x.dim() == 2 else 64, max(rows.size // 4, 32))

    def warmed(self, step: int) -> float:
        """Small steps at first, since a noisy target has been learned before the full rate is reached."""
        return min(1.0, 0.2 + step / 300)

    def set_kl_weight(self, weight: float) -> None:
        self.beta = weight

    def optimizers(self, num_data: float) -> list[Optimizer]:
        network = list(self.model.extractor.parameters())
        known = set(network)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in network if p.dim() > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [p for p in network if p.dim() <= 1]},
            {"params": [p for p in self.parameters() if p not in known], "lr": 2 * HEAD_RATE},
        ]
        return [torch.optim.AdamW(groups, self.learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=True)]

    def penalty(self) -> Tensor:
        return self.beta * self.model.variational_strategy.kl_divergence().sum() - log_prior(self)

    def condition(self, rows: Rows) -> None:
        """The draws' batches go through the rows in passes, so that their errors cancel in the mean."""
        x = rows.x if rows.size > 1 else rows.x.repeat_interleave(2, 0)
        size = max(len(x) // max(math.ceil(len(x) / self.batch_size), 2), 2)
        collect_statistics(self.model.extractor, DataLoader(TensorDataset(x), size, shuffle=True))
