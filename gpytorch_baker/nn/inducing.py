"""Batch norm for a batch that ends in inducing inputs, which must not enter its statistics."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm
from torch.overrides import TorchFunctionMode


@contextmanager
def leading_row_statistics(layers: Iterable[nn.Module], num_data: int, num_rows: int) -> Iterator[None]:
    """Within a block, run these layers under :class:`LeadingRowStatistics`.

    This is for a forward pass that checkpointing repeats, which a mode that was entered outside does not reach.
    """
    with ExitStack() as stack:
        for layer in layers:

            def forward(*args: Any, layer: Any = layer) -> Any:
                with LeadingRowStatistics(num_data, num_rows):
                    return type(layer).forward(layer, *args)

            stack.enter_context(patch.object(layer, "forward", forward))
        yield


class LeadingRowStatistics(TorchFunctionMode):
    """Within this block, batch norm takes its statistics from the first ``num_data`` of ``num_rows`` rows only.

    The other rows are normalized with them, and gradients flow through them for all rows. It works on the function
    that the layers call, so subclasses that add an activation are covered too.

    >>> with LeadingRowStatistics(2, 3):
    ...     torch.nn.BatchNorm1d(1, affine=False)(torch.tensor([[0.0], [2.0], [9.0]])).flatten().round()
    tensor([-1.,  1.,  8.])
    """

    def __init__(self, num_data: int, num_rows: int) -> None:
        super().__init__()
        self.num_data, self.num_rows = num_data, num_rows

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        arguments = (running_mean, running_var, weight, bias, training, momentum, eps)
        if not training:
            return batch_norm(input, *arguments)
        if len(input) != self.num_rows:
            raise ValueError(
                f"A batch-norm layer got {len(input)} rows for {self.num_rows} inputs, so the inducing points cannot "
                'be told from the data. Keep one row per input in dimension 0, or use inducing_space="feature".'
            )
        data, others = input.split([self.num_data, self.num_rows - self.num_data])
        precise = data.to(torch.promote_types(data.dtype, torch.float32))
        variance, mean = torch.var_mean(precise, [0, *range(2, data.dim())], correction=0, keepdim=True)
        others = (others - mean) * (variance + eps).rsqrt()
        others = others if weight is None else others * weight.view_as(mean)
        others = others if bias is None else others + bias.view_as(mean)
        return torch.cat([batch_norm(data, *arguments), others.to(input.dtype)])
