from typing import Any

from gpytorch.kernels import Kernel
from torch import Tensor

from ..linalg.kernel_matrices import features_of
from ..nn.field import Field
from .feature_kernel import FeaturePredictionStrategy
from .field_kernel import FieldKernel
from .wrapper_kernel import Decomposition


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

    def decompose(self, x: Tensor) -> Decomposition:
        x = self._columns(x)
        return Decomposition(x, self._field_values(x))

    def prediction_strategy(self, train_inputs: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        has_features = features_of(args[0].lazy_covariance_matrix[..., :1, :1]) is not None
        strategy = FeaturePredictionStrategy if has_features else super().prediction_strategy
        return strategy(train_inputs, *args, **kwargs)
