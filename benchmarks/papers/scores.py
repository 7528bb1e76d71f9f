"""Candidates for a novelty score: one number for each input, higher for stranger ones."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gpytorch_baker import Prediction

Scores = dict[str, Tensor]
ANGULAR = "angular draw variance"


def entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)


def draw_scores(logits: Tensor, probs: Tensor) -> Scores:
    """From the logits and the class probabilities under each draw, both ``K x n x C``."""
    scores = {"entropy": entropy(probs.mean(0)), "largest logit": -logits.mean(0).amax(-1)}
    if len(logits) == 1:
        return scores
    centred = logits - logits.mean(-1, keepdim=True)
    spread = centred.var(0, correction=0).sum(-1)
    return scores | {
        "mutual information": scores["entropy"] - entropy(probs).mean(0),
        "draw variance": logits.var(0, correction=0).sum(-1),
        "centred draw variance": spread,
        "relative draw variance": spread / centred.mean(0).square().sum(-1),
        ANGULAR: normalize(centred, dim=-1).var(0, correction=0).sum(-1),
    }


def sample_scores(logits: Tensor) -> tuple[Tensor, Scores]:
    """The class probabilities and the scores of a network's samples, or of an ensemble's members."""
    probs = logits.double().softmax(-1)
    return probs.mean(0), draw_scores(logits, probs)


def gp_scores(prediction: Prediction) -> tuple[Tensor, Scores]:
    scores = draw_scores(prediction.draw_means, prediction.draw_probs.double())
    scores["conditional variance"] = prediction.conditional_variance.sum(-1)
    if len(prediction.draw_means) > 1:
        scores["total variance"] = prediction.variance.sum(-1)
    return prediction.probs, scores
