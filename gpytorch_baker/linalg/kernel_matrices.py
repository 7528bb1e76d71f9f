"""Kernel matrices without GPyTorch's lazy evaluation, which is neither safe in threads nor can be exported."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, LinearKernel, MultitaskKernel, ProductKernel, ScaleKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator, to_dense
from linear_operator.operators import AddedDiagLinearOperator
from torch import Tensor

from .._utils.host import LAZY_EVALUATION
from .._utils.protocols import inherits
from .operators import FeatureOperator, has_root

Matrix = Any  # a Tensor or a LinearOperator


def evaluate_kernel(kernel: Kernel, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Matrix:
    """``kernel.forward(x1, x2, diag)`` with nothing left lazy, and as a ``FeatureOperator`` if it has features.

    >>> x = torch.randn(5, 2)
    >>> evaluate_kernel(ScaleKernel(LinearKernel()) + LinearKernel(active_dims=[0]), x, x).left.shape
    torch.Size([5, 3])
    """
    if inherits(kernel, ScaleKernel, "forward"):
        base, scale = evaluate_kernel(kernel.base_kernel, x1, x2, diag, **params), kernel.outputscale.unsqueeze(-1)
        if isinstance(base, FeatureOperator):
            return FeatureOperator(*(factor * scale.sqrt().unsqueeze(-1) for factor in base.factors))
        return base * (scale if diag else scale.unsqueeze(-1))
    if inherits(kernel, ProductKernel, "forward"):
        return functools.reduce(torch.mul, (to_dense(call_kernel(k, x1, x2, diag, **params)) for k in kernel.kernels))
    if inherits(kernel, AdditiveKernel, "forward"):
        terms = [call_kernel(term, x1, x2, diag, **params) for term in kernel.kernels]
        if not all(isinstance(term, FeatureOperator) for term in terms):
            terms = [term.to_dense() if isinstance(term, FeatureOperator) else term for term in terms]
        return sum(terms[1:], terms[0])
    if inherits(kernel, LinearKernel, "forward"):  # its own branches on the number of rows, which an export cannot
        factors = [x * kernel.variance.sqrt() for x in ((x1,) if x1 is x2 else (x1, x2))]
        return (factors[0] * factors[-1]).sum(-1) if diag else FeatureOperator(*factors)
    if inherits(kernel, MultitaskKernel, "forward"):
        data = to_dense(evaluate_kernel(kernel.data_covar_module, x1, x2, diag, **params))
        tasks = kernel.task_covar_module.covar_matrix.to_dense()
        if diag:
            return (data.unsqueeze(-1) * tasks.diagonal(dim1=-1, dim2=-2).unsqueeze(-2)).flatten(-2)
        return interleave(data[..., None, None] * tasks[..., None, None, :, :])

    calls_others = next(kernel.sub_kernels(), None) is not None and not getattr(kernel, "uses_call_kernel", False)
    with LAZY_EVALUATION if calls_others else nullcontext():
        matrix = kernel.forward(x1, x2, diag=diag, **params)
        matrix = matrix.evaluate_kernel() if calls_others and isinstance(matrix, LinearOperator) else matrix
    if diag and matrix.dim() > max(x1.dim() - 2, len(kernel.batch_shape)) + 1:  # the kernel has ignored diag
        return matrix.diagonal(dim1=-1, dim2=-2)
    return FeatureOperator(matrix.root.to_dense()) if has_root(matrix) else matrix


def call_kernel(kernel: Kernel, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Matrix:
    """``kernel(x1, x2, diag)``: as :func:`evaluate_kernel`, but the kernel selects its ``active_dims`` first."""
    matrix = kernel(x1, None if x1 is x2 else x2, **params)
    if not isinstance(matrix, LazyEvaluatedKernelTensor):
        return matrix.diagonal(dim1=-1, dim2=-2) if diag else matrix
    return evaluate_kernel(matrix.kernel, matrix.x1, matrix.x2, diag, **matrix.params)


def active_columns(kernel: Kernel, x: Tensor) -> Tensor:
    """The columns of ``x`` that ``kernel(x)`` passes on to ``kernel.forward``."""
    return x if kernel.active_dims is None else x.index_select(-1, kernel.active_dims)


def evaluated(covariance: LinearOperator) -> Matrix:
    """``covariance``, through :func:`evaluate_kernel` if it is a lazy kernel matrix."""
    if not is_lazy_kernel(covariance):
        return covariance
    return evaluate_kernel(covariance.kernel, covariance.x1, covariance.x2, **covariance.params)


def is_lazy_kernel(covariance: LinearOperator) -> bool:
    return isinstance(covariance, LazyEvaluatedKernelTensor) and not covariance.last_dim_is_batch


def features_of(covariance: Matrix) -> Tensor | None:
    """The features of a covariance at one set of inputs, or None if its kernel does not have finitely many."""
    if is_lazy_kernel(covariance):
        covariance = evaluate_kernel(covariance.kernel, covariance.x1, covariance.x1, **covariance.params)
    if isinstance(covariance, FeatureOperator) and covariance.is_symmetric:
        return covariance.left
    return covariance.root.to_dense() if has_root(covariance) else None


def dense_float64(covariance: Matrix) -> Tensor:
    """``covariance`` as a float64 matrix. Features are multiplied in float64, so the result stays positive definite."""
    if isinstance(covariance, AddedDiagLinearOperator):
        return functools.reduce(torch.add, map(dense_float64, covariance.linear_ops))
    covariance = evaluated(covariance)
    features = features_of(covariance)
    return to_dense(covariance if features is None else FeatureOperator(features.double())).double()


def interleave(blocks: Tensor) -> Tensor:
    """From ``... x m x n x T x T`` to ``... x mT x nT``."""
    return blocks.transpose(-3, -2).flatten(-2).flatten(-3, -2)
