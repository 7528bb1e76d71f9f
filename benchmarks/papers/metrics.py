"""Scores of predictions, and the statistics that compare methods."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import stats
from torch import Tensor
from torch.nn.functional import one_hot


def accuracy(probs: Tensor, y: Tensor) -> float:
    return (probs.argmax(-1) == y).double().mean().item()


def nll(probs: Tensor, y: Tensor) -> float:
    picked = probs.gather(-1, y.long().unsqueeze(-1))
    return -picked.clamp_min(torch.finfo(probs.dtype).tiny).log().mean().item()


def loss(guesses: Tensor, y: Tensor) -> float:
    """What validation minimizes: the MSE of means, or for labels half the Brier score of probabilities.

    That follows accuracy more closely than the NLL does, which a few confident errors can decide.
    """
    if y.is_floating_point():
        return (guesses - y).square().mean().item()
    return (guesses - one_hot(y, guesses.size(-1))).square().sum(-1).mean().item() / 2


def calibration_error(probs: Tensor, y: Tensor, num_bins: int = 15) -> float:
    """The mean gap between confidence and accuracy, over bins of confidence of equal width."""
    confidence, guess = probs.double().max(-1)
    bins = (confidence * num_bins).long().clamp_max(num_bins - 1)
    return torch.bincount(bins, weights=confidence - (guess == y).double()).abs().sum().item() / len(y)


def classification(probs: Tensor, y: Tensor) -> dict[str, float]:
    return {"accuracy": accuracy(probs, y), "nll": nll(probs, y), "ece": calibration_error(probs, y)}


def auroc(familiar: Tensor, strange: Tensor) -> float:
    """The chance that a strange input scores higher than a familiar one. Ties count half."""
    ranks = stats.rankdata(torch.cat([strange, familiar]).numpy())[: len(strange)]
    return float((ranks.mean() - (len(strange) + 1) / 2) / len(familiar))


def paired_p_value(first: ArrayLike, second: ArrayLike) -> float:
    """Of the two-sided paired t-test. It is 1 where there is no evidence: a single pair, or no difference at all."""
    differences = np.subtract(first, second)
    if len(differences) < 2 or not differences.any():
        return 1.0
    error = differences.std(ddof=1) / np.sqrt(len(differences))
    return float(2 * stats.t.sf(abs(differences.mean()) / error, len(differences) - 1)) if error else 0.0


def mean_ranks(losses: ArrayLike) -> np.ndarray:
    """Each method's mean rank, for ``sets x methods`` losses. The lowest loss has rank 1, and ties share theirs."""
    return stats.rankdata(losses, axis=1).mean(0)
