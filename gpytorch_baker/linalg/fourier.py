"""The BaKer mapping of inputs, given its frequencies."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._utils.host import is_traced, is_transformed

MIN_FUSED_ENTRIES = 2**13  # below, the passes over the entries take less time than a call of _Waves


def fourier_features(x: Tensor, frequencies: Tensor, weights: Tensor | float) -> Tensor:
    r""":math:`[\cos \omega x + \cos \omega' x, \sin \omega x + \sin \omega' x] / 2`, weighted: ``... x n x 2M``.

    The sum of two waves is one wave under an envelope, which saves a quarter of the trigonometry.

    :param frequencies: ``... x 2 x M x d``, or ``... x 1 x M x d`` if the two are tied.
    :param weights: A number, or ``... x 1 x M``.
    """
    (first, *second), angles = frequencies.unbind(-3), x @ frequencies.mean(-3).mT
    if not second:
        return waves(angles, weights)
    beats = x @ ((first - second[0]) / 2).mT
    if is_traced(x) or is_transformed() or angles.numel() < MIN_FUSED_ENTRIES or _has_tangent(angles, weights):
        return waves(angles, weights * beats.cos())
    return _Waves.apply(angles, beats, weights if isinstance(weights, Tensor) else angles.new_tensor(weights))


def _has_tangent(*values: Tensor | float) -> bool:
    return any(isinstance(value, Tensor) and unpack_dual(value).tangent is not None for value in values)


def waves(angles: Tensor, envelope: Tensor | float) -> Tensor:
    """The cosines, then the sines, each times ``envelope``."""
    return torch.cat([envelope * angles.cos(), envelope * angles.sin()], -1)


class _Waves(torch.autograd.Function):
    """``waves(angles, weights * cos(beats))``, with a third of the temporary tensors."""

    @staticmethod
    def forward(ctx: Any, angles: Tensor, beats: Tensor, weights: Tensor) -> Tensor:
        cos, sin, envelope = angles.cos(), angles.sin(), beats.cos()
        ctx.save_for_backward(angles, beats, weights, cos, sin, envelope)
        envelope = envelope * weights
        features = envelope.new_empty(*envelope.shape[:-1], 2 * envelope.size(-1))
        for wave, half in zip((cos, sin), features.chunk(2, -1), strict=True):
            torch.mul(envelope, wave, out=half)
        return features

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        angles, beats, weights, cos, sin, envelope = ctx.saved_tensors
        if torch.is_grad_enabled():  # for second derivatives
            cos, sin, envelope = angles.cos(), angles.sin(), beats.cos()
        of_cos, of_sin = gradient.chunk(2, -1)
        of_envelope = (of_cos * cos).addcmul_(of_sin, sin)
        of_angles = (of_sin * cos).addcmul_(of_cos, sin, value=-1).mul_(envelope).mul_(weights)
        of_weights = of_envelope * envelope if ctx.needs_input_grad[2] else None
        return of_angles, (beats.sin() * of_envelope).mul_(-weights), of_weights
