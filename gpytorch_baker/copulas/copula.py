import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from .._utils.host import set_batch_shape, validate_sample
from ._numerics import TINY, Table, inside_unit_interval, normal_cdf, normal_rule

_Self = TypeVar("_Self", bound="Copula")
_Method = TypeVar("_Method", bound=Callable[..., Tensor])

_SCORE_RANGE = (-12.0, 8.0)  # above 8, float64 cannot tell Phi from 1
_BISECTIONS = 24
_TABLE_SIZE = 64


def in_float64(method: _Method) -> _Method:
    """Run a copula's method with its parameter and arguments in float64, and round the result to their own dtype."""

    @functools.wraps(method)
    def wrapper(self: "Copula", *args: Tensor, **kwargs: Tensor) -> Tensor:
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in (self._like, *args, *kwargs.values())))
        doubled = {name: x.double() for name, x in kwargs.items()}
        return method(self._map(_to_float64), *(x.double() for x in args), **doubled).to(dtype)

    return cast(_Method, wrapper)


def _to_float64(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def as_parameter(
    value: Tensor | float, is_valid: Callable[[Tensor], Tensor], rule: str, validate_args: bool | None
) -> Tensor:
    """``value`` as a floating-point tensor. Unless ``validate_args`` is False, an invalid entry raises ``rule``."""
    value = torch.as_tensor(value)
    if not value.is_floating_point():
        value = value.to(torch.get_default_dtype())
    if validate_args is not False and not (valid := value.isfinite() & is_valid(value)).all():
        raise ValueError(f"{rule}, but got {value[~valid][0].item()}.")
    return value


class Copula(Distribution):
    r"""A distribution of :math:`(u, v)` on :math:`[0, 1]^2` with uniform marginals.

    Samples have shape ``sample_shape x batch_shape x 2``. A bridge learns a copula through :meth:`from_raw`, draws
    from it through :meth:`couple`, and adds :meth:`mutual_information` to its KL.

    A new family defines its constructor, :meth:`from_raw`, :meth:`to_raw`, and :meth:`cdf` or :meth:`conditional_cdf`.
    The other methods are then derived numerically; override any for which you know a closed form.

    :param parameter: The family's parameter. Its shape is the batch shape.
    :param validate_args: Check parameters and values, as other torch distributions do.

    >>> class FGMCopula(Copula):
    ...     def __init__(self, theta):
    ...         self.theta = torch.as_tensor(theta)
    ...         super().__init__(self.theta)
    ...
    ...     def cdf(self, value):
    ...         u, v = value.unbind(-1)
    ...         return u * v * (1 + self.theta * (1 - u) * (1 - v))
    >>> FGMCopula(0.9).kendall_tau()  # 2 theta / 9
    tensor(0.2000)
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.independent(constraints.unit_interval, 1)
    has_rsample = True

    def __init__(self, parameter: Tensor, validate_args: bool | None = None) -> None:
        if not isinstance(parameter, Tensor) or not parameter.is_floating_point():
            raise TypeError(f"A copula's parameter must be a floating-point tensor, but got {parameter!r}.")
        self._like = parameter
        super().__init__(parameter.shape, torch.Size([2]), validate_args=validate_args)

    @classmethod
    def from_raw(cls, raw: Tensor) -> "Copula":
        """The member of the family for an unconstrained parameter; zero is at or near independence."""
        raise NotImplementedError(f"To be learned, {cls.__name__} must define the class method from_raw(raw).")

    def to_raw(self) -> Tensor:
        """The inverse of :meth:`from_raw`, finite also on a closed end of the range. Shape: ``batch_shape``."""
        raise NotImplementedError(f"To start a bridge from an instance, {type(self).__name__} must define to_raw().")

    def has_fixed_support(self) -> bool:
        """Whether the support stays in place when the parameter moves, as a score-function gradient needs it to."""
        return True

    def expand(self: _Self, batch_shape: Sequence[int], _instance: Any = None) -> _Self:
        """The same copula with a larger batch shape. The parameter is not copied."""
        new = self._map(lambda x: x.expand(batch_shape) if x.shape == self.batch_shape else x)
        set_batch_shape(new, new._like.shape)
        return new

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Differentiable samples, strictly inside the unit square: ``sample_shape x batch_shape x 2``."""
        shape = (*sample_shape, *self.batch_shape, 2)
        first, noise = torch.randn(shape, dtype=self._like.dtype, device=self._like.device).double().unbind(-1)
        scores = torch.stack([first, self._map(_to_float64).couple(first, noise)], -1)
        return inside_unit_interval(normal_cdf(scores).to(self._like.dtype))

    @in_float64
    def cdf(self, value: Tensor) -> Tensor:
        r""":math:`C(u, v) = \int_0^u h(v \mid s)\, ds`, for ``value`` of shape ``... x 2``. Shape: ``...``."""
        self._check_is_defined()
        u, v = self._unbind(value)
        nodes, weights = normal_rule(1 / 16, 7, u.device)
        fractions = normal_cdf(nodes).view(-1, *[1] * u.dim())
        return u * torch.tensordot(weights, self.conditional_cdf(_stack(u * fractions, v)), 1)

    @in_float64
    def conditional_cdf(self, value: Tensor) -> Tensor:
        r""":math:`h(v \mid u) = P(V \le v \mid U = u) = \partial C / \partial u`. Shapes as in :meth:`cdf`."""
        self._check_is_defined()
        return self._differentiate(type(self).cdf, _stack(*self._unbind(value)))[..., 0]

    @in_float64
    def log_prob(self, value: Tensor) -> Tensor:
        r"""The log of the density :math:`c = \partial h / \partial v`. Shapes as in :meth:`cdf`."""
        u, v = self._unbind(value)
        if self._overrides("log_prob_scores"):
            return self.log_prob_scores(torch.special.ndtri(u), torch.special.ndtri(v))
        density = self._differentiate(type(self).conditional_cdf, _stack(u, v))[..., 1]
        return density.clamp(min=TINY).log().masked_fill(density <= 0, -math.inf)

    @in_float64
    def log_prob_scores(self, first: Tensor, second: Tensor) -> Tensor:
        r""":math:`\log c(\Phi(z), \Phi(z'))` at normal scores, which tell tail points apart where uniforms round to 1.

        The arguments broadcast with each other and with ``batch_shape``.
        """
        return self.log_prob(_stack(normal_cdf(first), normal_cdf(second)))

    @in_float64
    def couple(self, first: Tensor, noise: Tensor) -> Tensor:
        r"""Turn independent standard Normal ``noise`` into :math:`\Phi^{-1}(v)`, given :math:`\Phi^{-1}(u)`.

        This solves :math:`h(v \mid u) = \Phi(\text{noise})`. The arguments broadcast with each other and with
        ``batch_shape``.
        """
        u, target, _ = torch.broadcast_tensors(normal_cdf(first), normal_cdf(noise), self._like)
        with torch.no_grad():
            low, high = _SCORE_RANGE
            second, radius = torch.full_like(u, (low + high) / 2), (high - low) / 2
            for _step in range(_BISECTIONS):
                radius /= 2
                is_low = self.conditional_cdf(_stack(u, normal_cdf(second))) < target
                second = torch.where(is_low, second + radius, second - radius)
            slope = (self.log_prob_scores(first, second) - 0.5 * second.square()).exp() / math.sqrt(2 * math.pi)
        # One Newton step, kept inside the bracket, polishes the root and carries the implicit function's gradient.
        step = (target - self.conditional_cdf(_stack(u, normal_cdf(second)))) / slope.where(slope > 0, math.inf)
        return second + step.detach().clamp(-radius, radius) + (step - step.detach())

    @in_float64
    def mutual_information(self) -> Tensor:
        r""":math:`I(c) = E_c[\log c]`, the KL divergence from independence. Shape: ``batch_shape``."""

        def log_density(copula: Copula, first: Tensor, second: Tensor) -> Tensor:
            log_prob = copula.log_prob_scores(first, second)
            return log_prob.masked_fill(log_prob.isneginf(), 0.0)  # a far node that rounding put outside the support

        return self._mean(log_density)

    @in_float64
    def kendall_tau(self) -> Tensor:
        r"""Kendall's rank correlation, :math:`4 E_c[C] - 1`. Shape: ``batch_shape``."""
        return 4 * self._mean(lambda copula, x, y: copula.cdf(_stack(normal_cdf(x), normal_cdf(y)))) - 1

    def _mean(self, function: Callable[["Copula", Tensor, Tensor], Tensor]) -> Tensor:
        """The mean of ``function(copula, z, z')``. A large batch interpolates between a few members of its family."""
        if self._like.numel() <= _TABLE_SIZE or not (self._overrides("from_raw") and self._overrides("to_raw")):
            return self._integrate(function)
        position = self.to_raw().asinh()
        if not position.isfinite().all():
            return self._integrate(function)

        def members(positions: np.ndarray) -> np.ndarray:
            return self.from_raw(position.new_tensor(positions).sinh())._integrate(function).detach().cpu().numpy()

        return Table(members, position.min().item() - 0.01, position.max().item() + 0.01, _TABLE_SIZE)(position)

    def _integrate(self, function: Callable[["Copula", Tensor, Tensor], Tensor]) -> Tensor:
        # The grid is over the inputs of `couple`, so its nodes follow the mass however strong the dependence is.
        nodes, weights = normal_rule(0.5, 6, self._like.device)
        grid, weights = torch.cartesian_prod(nodes, nodes), weights.outer(weights).flatten()
        keep = grid.square().sum(-1) <= 36
        first, noise = grid[keep].view(-1, *[1] * len(self.batch_shape), 2).unbind(-1)
        values = function(self, first, self.couple(first, noise))
        return torch.tensordot(weights[keep] / weights[keep].sum(), values, 1)

    def _differentiate(self: _Self, method: Callable[[_Self, Tensor], Tensor], value: Tensor) -> Tensor:
        """The gradient of ``method`` in (u, v), point by point, also where the caller has turned autograd off."""
        tensors = [x for x in (value, *vars(self).values()) if isinstance(x, Tensor)]
        keep_graph = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        with torch.inference_mode(False), torch.enable_grad():
            copula = self._map(lambda x: x.clone() if x.is_inference() else x)
            point = value if keep_graph and value.requires_grad else value.detach().clone().requires_grad_()
            return torch.autograd.grad(method(copula, point).sum(), point, create_graph=keep_graph)[0]

    def _unbind(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """u and v, checked, moved off the edges of the square, and broadcast with the batch shape."""
        validate_sample(self, value)
        u, v, _ = torch.broadcast_tensors(*inside_unit_interval(value).unbind(-1), self._like)
        return u, v

    def _map(self: _Self, function: Callable[[Tensor], Tensor]) -> _Self:
        """A shallow copy with ``function`` applied to its tensors."""
        new = copy.copy(self)
        new._like = function(self._like)
        for name, x in vars(self).items():
            if isinstance(x, Tensor):
                vars(new)[name] = new._like if x is self._like else function(x)
        return new

    def _overrides(self, name: str) -> bool:
        return next(cls for cls in type(self).__mro__ if name in vars(cls)) is not Copula

    def _check_is_defined(self) -> None:
        if not (self._overrides("cdf") or self._overrides("conditional_cdf")):
            raise NotImplementedError(
                f"{type(self).__name__} must define cdf(value) or conditional_cdf(value). "
                "Its other methods are derived from either."
            )


def _stack(u: Tensor, v: Tensor) -> Tensor:
    return inside_unit_interval(torch.stack(torch.broadcast_tensors(u, v), -1))
