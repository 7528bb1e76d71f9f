"""Checks of user input. Each message names the cause and the fix."""

import importlib
import math
import numbers
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..settings import BaKerWarning
from .host import is_traced, is_transformed


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}.")
    return int(value)


def check_positive(name: str, value: Any, alternative: str = "") -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be {alternative and alternative + ' or '}a positive number, but got {value!r}.")
    return float(value)


def check_level(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but got {level}.")
    return level


def check_kl_weight(value: Any, name: str = "kl_weight") -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0 (1 is the ELBO), but got {value!r}.")
    return float(value)


def check_option(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"Unknown {name} {value!r}. Choose one of {', '.join(map(repr, options))}.")
    return value


def can_read(value: Tensor, in_step: bool = False) -> bool:
    """Whether a check may branch on the values of a tensor.

    :param in_step: The check is part of each training step. There it does not make the host wait for an accelerator.
    """
    return (value.is_cpu if in_step else not value.is_meta) and not (is_traced(value) or is_transformed())


def check_tensor(name: str, value: Any, dtype: torch.dtype | None = None, *, in_step: bool = False) -> Tensor:
    """Require a finite tensor, of the model's ``dtype`` if that is given. See :func:`can_read` for ``in_step``."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a tensor, but got {type(value).__name__}. Convert it with torch.as_tensor(np.array(...))."
        )
    if dtype is not None and value.dtype != dtype:
        other_fix = f", or the model with model.to({value.dtype})" if value.is_floating_point() else ""
        raise TypeError(
            f"{name} has dtype {value.dtype}, but the model has {dtype}. Convert it with .to({dtype}){other_fix}."
        )
    # A finite sum clears every entry in one pass. One that is not finite may only have overflowed.
    is_clear = not can_read(value, in_step) or value.detach().sum().isfinite()
    if not is_clear and (count := int((~value.isfinite()).sum())):
        raise ValueError(
            f"{name} has {count} NaN or infinite values. Drop or impute them; if they come from a network in "
            "training, lower the learning rate."
        )
    return value


def check_noise(noise: Any, *, in_step: bool = False) -> Tensor:
    """Require known noise variances that are finite and not negative."""
    if can_read(check_tensor("noise", noise, in_step=in_step), in_step) and (noise < 0).any():
        raise ValueError("noise is a variance, so it cannot be negative. Square a standard deviation.")
    return noise


def check_unmasked(name: str, value: Any) -> Any:
    """Refuse a NumPy array with masked entries, since converting it would read the values under the mask."""
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has {np.ma.count_masked(value)} masked entries. Drop or impute these missing values.")
    return value


def check_columns(x: Tensor, num_dims: int, owner: str) -> None:
    if x.dim() < 2 or x.size(-1) != num_dims:
        raise ValueError(
            f"{owner} expects rows with {num_dims} columns, but got shape {tuple(x.shape)}. "
            f"Pass a tensor of shape ... x n x {num_dims}, or build it for that many columns."
        )


def dtype_of(model: nn.Module) -> torch.dtype | None:
    """The floating-point type of the parameters, if they agree on one."""
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    return dtypes.pop() if len(dtypes) == 1 else None


def check_extra(module: str, extra: str) -> None:
    """Require an optional dependency, which the extra of this name installs."""
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(
            f'This part of gpytorch_baker needs {module}. Install it with: pip install "/path/to/the/clone[{extra}]"',
            name=module,
        ) from error


def warn(message: str) -> None:
    warnings.warn(message, BaKerWarning, stacklevel=3)


def warn_if_unscaled(x: Tensor, owner: str) -> None:
    """Warn if the columns of ``x`` (``... x n x d``) are far from the unit scale that a default start assumes."""
    if not can_read(x) or x.size(-2) < 2:
        return
    spread, centre = torch.std_mean(x.detach(), dim=-2)
    if centre.abs().max() > 10 or spread.max() > 10 or 0 < spread.max() < 0.02:
        warn(
            f"{owner} is being trained on unscaled inputs (means up to {centre.abs().max():.3g}, standard deviations "
            f"up to {spread.max():.3g}). Call gpytorch_baker.initialize_from_data(model, train_x, train_y) first."
        )
