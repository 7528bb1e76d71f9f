"""The BaKer mapping of inputs, given its frequencies."""

import torch
from torch import Tensor


def fourier_features(x: Tensor, frequencies: Tensor, weights: Tensor | float) -> Tensor:
    r""":math:`[\cos \omega x + \cos \omega' x, \sin \omega x + \sin \omega' x] / 2`, weighted: ``... x n x 2M``.

    :param frequencies: ``... x 2 x M x d``, or ``... x 1 x M x d`` if the two are tied.
    :param weights: A number, or ``... x 1 x M``.
    """
    first, *second = frequencies.unbind(-3)
    if second:  # the sum of two waves is one wave under an envelope, which saves a quarter of the trigonometry
        weights = weights * (x @ ((first - second[0]) / 2).mT).cos()
    angles = x @ frequencies.mean(-3).mT
    return torch.cat([weights * angles.cos(), weights * angles.sin()], -1)
