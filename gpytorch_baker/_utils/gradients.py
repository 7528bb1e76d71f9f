"""Gradients that are summed piece by piece, so that no piece's graph has to be kept."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class GradientSum:
    """Sums, in float64, the gradients of several outputs with respect to whatever leaves they depend on."""

    def __init__(self) -> None:
        self.totals: dict[Tensor, Tensor] = {}

    def add(self, outputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> None:
        live = [(output, grad) for output, grad in zip(outputs, upstream, strict=True) if output.requires_grad]
        if not live:
            return
        outputs, upstream = zip(*live, strict=True)
        leaves = leaves_of(outputs)
        # The graph is retained because the pieces may share its beginning. The rest goes when the outputs do.
        for leaf, grad in zip(
            leaves, torch.autograd.grad(outputs, leaves, upstream, retain_graph=True, allow_unused=True), strict=True
        ):
            if grad is not None:
                self.totals[leaf] = self.totals.get(leaf, 0) + grad.double()

    def attach(self, value: Tensor) -> Tensor:
        """The scalar ``value``, with the summed gradients added to its own. There are no second derivatives."""
        return value + sum(((leaf - leaf.detach()) * total).sum().to(value) for leaf, total in self.totals.items())


def differentiable_gradients(plain: Callable[..., Any], inputs: Sequence[Tensor], upstream: Any) -> list[Tensor | None]:
    """Autograd's gradients of ``plain(*inputs)``, for a hand-written ``backward`` that must be differentiated again."""
    inputs = [part.view_as(part) for part in inputs]  # so that a tensor that is given twice gets two gradients
    live = [part for part in inputs if part.requires_grad]
    found = iter(torch.autograd.grad(plain(*inputs), live, upstream, create_graph=True, allow_unused=True))
    return [next(found) if part.requires_grad else None for part in inputs]


def leaves_of(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The tensors, such as parameters, that ``outputs`` have gradients for."""
    pending = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs]
    seen = dict.fromkeys(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in seen:
                seen[node] = None
                pending.append(node)
    return [node.variable for node in seen if hasattr(node, "variable")]
