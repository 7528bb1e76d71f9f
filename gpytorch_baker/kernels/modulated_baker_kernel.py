from typing import Any

from gpytorch.kernels import Kernel
from linear_operator import LinearOperator, to_dense
from torch import Tensor

from .._utils.precision import full_precision
from ..linalg.kernel_matrices import call_kernel, features_of
from ..linalg.operators import FeatureOperator
from ..nn.field import Field
from .feature_kernel import FeaturePredictionStrategy, is_same_input
from .field_kernel import FieldKernel


class ModulatedBaKerKernel(FieldKernel):
    r"""Any kernel, with an amplitude that differs from place to place.

    .. math:: k(x, y) = e^{g(x)} \, k_\text{base}(x, y) \, e^{g(y)}

    :math:`g` is a :class:`~gpytorch_baker.nn.BaKerField`. It starts at zero, so the kernel starts as its base. This
    kernel's own ``lengthscale`` is that of :math:`g`. A base with finitely many features keeps its low rank.

    :param base_kernel: A kernel on ``num_dims`` columns.
    :param num_dims: The number of (active) input columns.
    :param field: One with a single output, in the place of the kernel's own.
    :param options: ``Kernel``'s keywords, and those of ``BaKerField``, such as ``num_pairs``.

    >>> import torch
    >>> from gpytorch.kernels import MaternKernel
    >>> kernel, x = ModulatedBaKerKernel(MaternKernel(), 2), torch.randn(5, 2)
    >>> torch.allclose(kernel(x).to_dense(), kernel.base_kernel(x).to_dense())
    True
    """

    def __init__(self, base_kernel: Kernel, num_dims: int, *, field: Field | None = None, **options: Any) -> None:
        super().__init__(base_kernel, num_dims, 1, field, options)

    def amplitude(self, x: Tensor) -> Tensor:
        """:math:`e^{g(x)}` under the current draw: ``... x n``."""
        return self._field_values(self._active(x)).squeeze(-1).exp()

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor | LinearOperator:
        inputs = [self._columns(x) for x in ((x1,) if is_same_input(x1, x2) else (x1, x2))]
        count = self.num_outputs_per_input(x1, x2)
        scales = [self._field_values(x).exp() for x in inputs]  # ... x n x 1
        scales = scales if count == 1 else [scale.repeat_interleave(count, -2) for scale in scales]
        with full_precision():
            base = call_kernel(self.base_kernel, inputs[0], inputs[-1], diag, **params)
        if diag:
            return base * (scales[0] * scales[-1]).squeeze(-1)
        if isinstance(base, FeatureOperator) and len(base.factors) == len(scales):
            return FeatureOperator(*(factor * scale for factor, scale in zip(base.factors, scales, strict=True)))
        return to_dense(base) * (scales[0] * scales[-1].mT)

    def prediction_strategy(self, train_inputs: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        has_features = features_of(args[0].lazy_covariance_matrix[..., :1, :1]) is not None
        strategy = FeaturePredictionStrategy if has_features else super().prediction_strategy
        return strategy(train_inputs, *args, **kwargs)
