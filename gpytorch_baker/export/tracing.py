"""Tracing in which only what depends on the input enters the graph.

Draws, constraints and factorizations are worked out on the real tensors, and become constants. So they may branch on
values, and may use operators that ONNX lacks, and ``freeze`` need not prepare anything for an export that may not come.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from scipy.special import erfcx
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.torch_version import TorchVersion

from .._utils.host import ModuleT, is_traced, real_module, untraced
from .._utils.precision import is_autocast_on

OLDEST_TORCH = "2.7"  # before it, a module cannot tell an export from torch.compile


def is_export(x: Any) -> bool:
    """Whether ``x`` is the input of a call that ``torch.export`` records."""
    if torch.compiler.is_dynamo_compiling() and getattr(torch.compiler, "is_exporting", bool)():
        raise RuntimeError("A frozen model cannot be exported with strict=True. Pass strict=False.")
    return is_traced(x)


@contextmanager
def folding_constants(module: ModuleT) -> Iterator[ModuleT]:
    """Yields ``module`` with its real tensors, in a block that records only the operations on traced ones."""
    if TorchVersion(torch.__version__) < OLDEST_TORCH:
        raise RuntimeError(
            f"Export needs torch {OLDEST_TORCH} or later, and this is {torch.__version__}. Upgrade torch."
        )
    if is_autocast_on():
        raise RuntimeError("A frozen model cannot be exported under torch.autocast. Export it outside that block.")
    with real_module(module) as (real, placeholders), _Folding(placeholders):
        yield real


class _Folding(TorchFunctionMode):
    """:param placeholders: What stands for each parameter and buffer in the graph, by its ``id``."""

    def __init__(self, placeholders: dict[int, Tensor]) -> None:
        super().__init__()
        self.placeholders = placeholders
        self.constants: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _depends_on_input([*args, *kwargs.values()]):
            with untraced():
                return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if is_in_place and args else kwargs.get("out")
        if isinstance(target, Tensor) and not is_traced(target):
            raise TypeError(
                f"The model cannot be exported: it writes ({name}) into a tensor that does not depend on its input x. "
                "Make that tensor with x.new_zeros, or use an operation that is not in place."
            )
        if name == "squeeze" and len(args) == 2 and isinstance(args[1], int) and args[0].size(args[1]) != 1:
            return args[0]  # ONNX's Squeeze would fail
        if func is torch.equal:  # a kernel asks whether its two inputs are the same, and the known rows are constants
            return all(map(is_traced, args))
        if func is torch.cdist and kwargs.get("p") == 2:
            with self:
                return _distances(*args)
        if func is torch.linalg.solve_triangular and not is_traced(args[0]) and kwargs.get("left", True):
            with self:
                return _solve_by_inverse(*args, **kwargs)
        if func is torch.special.log_ndtr:
            with self:
                return _log_ndtr(*args)
        return func(*self._stored(args), **{key: self._stored(value) for key, value in kwargs.items()})

    def _stored(self, value: Any) -> Any:
        """``value`` as the graph should hold it: a view is copied, so that it does not bring all of its base along."""
        if type(value) in (tuple, list):
            return type(value)(map(self._stored, value))
        if not isinstance(value, Tensor) or is_traced(value):
            return value
        if id(value) in self.placeholders:
            return self.placeholders[id(value)]
        with untraced():
            if value not in self.constants or not torch.equal(self.constants[value], value):
                self.constants[value] = value.detach().clone(memory_format=torch.contiguous_format)
            return self.constants[value]


def _depends_on_input(value: Any) -> bool:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, (tuple, list)):
        return any(map(_depends_on_input, value))
    return is_traced(value) or isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))


def _solve_by_inverse(factor: Tensor, rhs: Tensor, **options: Any) -> Tensor:
    """ONNX has no triangular solve. The factor is a constant, so its inverse becomes one."""
    identity = torch.eye(factor.size(-1), dtype=factor.dtype, device=factor.device)
    return torch.linalg.solve_triangular(factor, identity, **options) @ rhs


def _distances(a: Tensor, b: Tensor) -> Tensor:
    left, right = a.double(), b.double().mT
    squares = (left * left).sum(-1, keepdim=True) + (right * right).sum(-2, keepdim=True) - (2 * left) @ right
    return squares.clamp_min(1e-30).sqrt().to(a.dtype)


def _log_ndtr(z: Tensor) -> Tensor:
    r"""ONNX has only erf, which loses the tails, and which onnxruntime lacks in float64.

    With :math:`t = 2 / (2 + u)`, :math:`\log(\mathrm{erfc}(u) / t) + u^2` is close to a polynomial in :math:`t`.

    >>> z = torch.linspace(-30, 30, 601, dtype=torch.float64)
    >>> torch.allclose(_log_ndtr(z), torch.special.log_ndtr(z), rtol=0, atol=1e-12)
    True
    """
    series = np.polynomial.chebyshev.chebinterpolate(lambda s: np.log(erfcx(4 / (s + 1) - 2) * 2 / (s + 1)), 23)
    coefficients = torch.tensor(np.polynomial.chebyshev.cheb2poly(series), device=z.device).unsqueeze(-1)
    degrees = torch.arange(len(series), dtype=torch.float64, device=z.device)
    u = torch.where(z < 0, -z, z).double() / degrees.new_tensor(math.sqrt(2))
    t = 2 / (2 + u)
    log_tail = (t / 2).log() - u * u + ((2 * t - 1).unsqueeze(-1).pow(degrees) @ coefficients).squeeze(-1)
    return torch.where(z < 0, log_tail, (-log_tail.exp()).log1p()).to(z.dtype)
