"""Models with a network in them. Both can overfit, so they stop early on validation rows."""

from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor
from torch.optim import Optimizer

from .._utils.host import replicate
from .._utils.rows import embedder_of
from ..likelihoods import SoftmaxLikelihood
from ..models import DKLBN
from ..nn import collect_statistics, parameter_groups
from .learner import Learner, VariationalLearner
from .likelihoods import WeightedLikelihood
from .rows import Rows

HEAD_RATE = 0.02  # for the parameters of a likelihood and of a GP, which start far from their optimum
WEIGHT_DECAY = 0.01


class Network(Learner):
    """A BaKer-Net's ELBO, under one draw for each step."""

    learning_rate = 0.02
    batch_size = 256
    period = 50
    patience = 4
    max_steps = max_final_steps = 4000
    final_share = 1.0
    overfits = needs_support = True

    def log_likelihood(self, batch: Rows) -> Tensor:
        return WeightedLikelihood(self.likelihood).expected_log_prob(batch, self.model(batch.x)).sum()

    def optimizers(self, num_data: float) -> list[Optimizer]:
        groups = [{"params": self.model.parameters()}, {"params": self.likelihood.parameters(), "lr": HEAD_RATE}]
        return [torch.optim.Adam(groups, self.learning_rate, betas=(0.9, 0.99), fused=True)]


class DeepKernel(VariationalLearner):
    """DKL-BN's ELBO."""

    model: DKLBN
    period = 50
    patience = 4
    max_steps = 4000
    overfits = True
    final_rate = 0.5  # low, since only early stopping keeps it from overfitting

    def __init__(self, model: DKLBN, likelihood: Likelihood, rows: Rows, learning_rate: float) -> None:
        super().__init__(model, likelihood)
        if isinstance(likelihood, SoftmaxLikelihood):
            likelihood.shares_samples = True
        self.learning_rate, self.validation_draws = learning_rate, 24 if rows.x.dim() == 2 else 8
        self.batch_size = min(256 if rows.x.dim() == 2 else 64, max(rows.size // 4, 32))

    def warmup_factor(self, step: int) -> float:
        """Small steps at first: on noisy targets the best state comes early, and large steps would pass it."""
        return min(1.0, 0.2 + step / 300)

    def optimizers(self, num_data: float) -> list[Optimizer]:
        head, backbone = parameter_groups(self.model.extractor, self.learning_rate)
        network, known = head["params"], set(self.model.extractor.parameters())
        groups: list[dict[str, Any]] = [
            {"params": [p for p in network if p.dim() > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [p for p in network if p.dim() <= 1]},
            {"params": [p for p in self.parameters() if p not in known], "lr": 2 * HEAD_RATE},
            backbone,
        ]
        return [torch.optim.AdamW(groups, self.learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=True)]

    @torch.no_grad()
    def check_period(self, batch: Rows) -> None:
        with torch.random.fork_rng([]):  # dropout must leave the steps' random numbers as they are
            features = replicate(self.model.extractor)(batch.x)
        if self.model.has_collapsed(features):
            raise FloatingPointError("the features have moved far from all inducing points")

    def condition(self, rows: Rows) -> None:
        """The draws' batches go through the rows in passes, so that their errors cancel in the mean."""
        extractor = self.model.extractor
        if (embed := embedder_of(extractor)) is not None:  # so that it runs once on a row
            rows = rows.take(torch.randperm(rows.size)[: extractor.num_draws * self.batch_size]).embedded(embed)
        collect_statistics(extractor, rows.input_loader(self.batch_size))
