"""How a bridge's KL enters GPyTorch's objectives exactly once.

A registered prior is the only hook that every stock objective adds with the same sign and scale, but GPyTorch reads a
prior once for each path to its module. Added loss terms are read once each, and before the priors. So an added term of
value zero opens the account, and the first read of the prior settles it. A strategy that has added the KL itself is
read earlier still, and marks it paid.
"""

from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from gpytorch.mlls import AddedLossTerm
from gpytorch.priors import Prior
from torch import Tensor


class Ledger(AddedLossTerm):
    """Whether the objective that is being evaluated still owes the KL."""

    holds_no_graph = True

    def __init__(self) -> None:
        self.owed = False
        self.paid = False

    def loss(self, *params: Any) -> float:
        self.owed, self.paid = not self.paid, False
        return 0.0

    def settle(self) -> bool:
        owed, self.owed = self.owed, False
        return owed


class Penalty(Prior):
    """A prior whose log density is minus its argument. Samplers of priors, such as BoTorch's, get zeros."""

    arg_constraints: dict[str, Any] = {}

    def __init__(self) -> None:
        super().__init__(validate_args=False)

    def log_prob(self, x: Tensor) -> Tensor:
        return -x

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.zeros(tuple(sample_shape))

    def __repr__(self) -> str:
        return "Penalty()"


def log_prior(owner: gpytorch.Module) -> Tensor | float:
    """The log density of the hyperparameters in ``owner``, without the bridges' KL."""
    # GPyTorch lists a prior once for each path to its module.
    priors = {(module, name.rpartition(".")[2]): (p, read) for name, module, p, read, _ in owner.named_priors()}
    terms = (p.log_prob(read(module)) for (module, _), (p, read) in priors.items() if not isinstance(p, Penalty))
    return sum(term.sum() for term in terms)
