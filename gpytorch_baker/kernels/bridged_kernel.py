import copy
from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor, nn

from .._utils.checks import can_read, check_columns, check_count, warn_if_unscaled
from .._utils.host import own_batch_shape
from .._utils.parameters import fit_to, location_and_spread, set_constrained
from .._utils.precision import checked_input
from ..bridge import Bridge, KLTerms, bridges
from ..linalg.lines import starting_lengthscale
from ..linalg.missing import MissingTargetsStrategy
from ..nn.field import BaKerField

KERNEL_KEYWORDS = ("ard_num_dims", "batch_shape", "active_dims", "lengthscale_prior", "lengthscale_constraint")


def take_kernel_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """Remove ``Kernel``'s own keywords from ``options`` and return them. What is left is for the bridges."""
    return {name: options.pop(name) for name in KERNEL_KEYWORDS if name in options}


class BridgedKernel(Kernel):
    """What the kernels with bridges share: checked and centred inputs, the KL, and batch indexing.

    The lengthscale is in the units of the inputs. Its default constraint is an exponential rather than GPyTorch's
    softplus, so that a learning rate means the same whatever those units are.
    """

    has_lengthscale = True
    center: Tensor
    initialized: Tensor

    def __init__(
        self,
        num_dims: int,
        *,
        ard_num_dims: int | None = -1,
        batch_shape: Sequence[int] | None = None,
        active_dims: Sequence[int] | Tensor | None = None,
        lengthscale_prior: Prior | None = None,
        lengthscale_constraint: Interval | None = None,
    ) -> None:
        num_dims = check_count("num_dims", num_dims)
        if active_dims is not None and len(active_dims) != num_dims:
            raise ValueError(f"num_dims must be the number of active_dims, {len(active_dims)}, but got {num_dims}.")
        if ard_num_dims not in (-1, None, 1, num_dims):
            raise ValueError(f"ard_num_dims must be num_dims ({num_dims}), or None for one shared lengthscale.")
        if lengthscale_constraint is None:
            lengthscale_constraint = Positive(torch.exp, torch.log)
        super().__init__(
            ard_num_dims=num_dims if ard_num_dims in (-1, num_dims) else None,
            batch_shape=torch.Size(batch_shape or ()),
            active_dims=active_dims,
            lengthscale_prior=lengthscale_prior,
            lengthscale_constraint=lengthscale_constraint,
        )
        self.num_dims = num_dims
        self.register_buffer("center", torch.zeros(*self.batch_shape, 1, num_dims))
        self.register_buffer("initialized", torch.zeros(self.batch_shape))  # AveragedModel cannot average a bool
        self._scale_is_checked = False

    @property
    def is_stationary(self) -> bool:
        return False

    @property
    def kl_weight(self) -> float:
        """The factor on the KL in an objective. It may be changed between steps."""
        return bridges(self)[0].kl_weight

    @kl_weight.setter
    def kl_weight(self, value: float) -> None:
        for bridge in bridges(self):
            bridge.kl_weight = value

    def kl_terms(self) -> KLTerms:
        """:meth:`kl_divergence`, split into ``marginals`` and ``copula``."""
        terms = zip(*(bridge.kl_terms() for bridge in bridges(self)), strict=True)
        return KLTerms(*(torch.stack(torch.broadcast_tensors(*parts)).sum(0) for parts in terms))

    def kl_divergence(self) -> Tensor:
        """The KL divergence of the frequencies from their prior, before ``kl_weight``. Shape: ``batch_shape``."""
        return torch.stack(torch.broadcast_tensors(*(bridge.kl_divergence() for bridge in bridges(self)))).sum(0)

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        """Set the centre and the lengthscales. :func:`~gpytorch_baker.initialize_from_data` calls this."""
        x = self._check(x)
        location, spread = location_and_spread(x)
        self.center = fit_to(location, self.center).clone()
        self.initialized = torch.ones_like(self.initialized)
        set_constrained(self, "lengthscale", starting_lengthscale(x, y, spread))

    def _check(self, x: Tensor) -> Tensor:
        x = checked_input(self, x, self.center.dtype)
        check_columns(x, self.num_dims, type(self).__name__)
        return x

    def _centered(self, x: Tensor) -> Tensor:
        # MultitaskKernel does not apply its base kernel's active_dims, and a ScaleKernel forgets them after an error.
        if isinstance(x, Tensor) and (x.dim() == 1 or x.size(-1) > self.num_dims):
            x = self._active(x)
        x = self._check(x)
        if self.training and torch.is_grad_enabled() and not self._scale_is_checked and not x.is_meta:
            self._scale_is_checked = True
            if not self.initialized.all():
                with torch.no_grad():
                    warn_if_unscaled(x / self.lengthscale, type(self).__name__)
        return x - self.center

    def _active(self, x: Tensor) -> Tensor:
        """The columns of ``x`` that the kernel reads."""
        if self.active_dims is None:
            return x.unsqueeze(-1) if x.dim() == 1 else x
        if can_read(self.active_dims, self.training) and x.size(-1) <= self.active_dims.max():
            raise ValueError(
                f"active_dims names column {int(self.active_dims.max())}, but the input has {x.size(-1)} columns. "
                "Pass all of the model's columns."
            )
        return x.index_select(-1, self.active_dims)

    def __call__(self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, **params: Any) -> Any:
        # An error in forward would come late, and GPyTorch would lose active_dims over it.
        for x in (x1,) if x2 is None or x2 is x1 else (x1, x2):
            self._check(self._active(x) if isinstance(x, Tensor) else x)
        if params.get("last_dim_is_batch"):
            raise ValueError(
                "This kernel does not factorize over the columns (last_dim_is_batch), as grid and structure kernels "
                "assume. Use it without them: a feature kernel scales to many rows by itself."
            )
        if diag:  # Kernel.__call__ takes the diagonal again if the batch is as large as the data
            first = self._active(x1)
            return self.forward(first, first if x2 is None else self._active(x2), diag=True, **params)
        return super().__call__(x1, x2, **params)

    def prediction_strategy(self, train_inputs: list[Tensor], prior: Any, train_labels: Tensor, *args: Any) -> Any:
        strategy = MissingTargetsStrategy if train_labels.isnan().any() else super().prediction_strategy
        return strategy(train_inputs, prior, train_labels, *args)

    def __getitem__(self, index: Any) -> "BridgedKernel":
        return self._select(self._members()[index]) if self.batch_shape else self

    def expand_batch(self, *sizes: Any) -> "BridgedKernel":
        batch_shape = torch.Size(sizes if isinstance(sizes[0], int) else sizes[0])
        return self if batch_shape == self.batch_shape else self._select(self._members().expand(batch_shape))

    def _members(self) -> Tensor:
        return torch.arange(self.batch_shape.numel()).view(self.batch_shape)

    def _select(self, members: Tensor) -> "BridgedKernel":
        """A copy whose batch holds the given members of this one's, with their current draws.

        ``Kernel``'s own indexing skips the bridges and corrupts ``active_dims``.
        """
        for bridge in bridges(self):
            bridge.refresh()
        kernel = copy.deepcopy(self)
        for module in kernel.modules():
            if not isinstance(module, (Kernel, Bridge, BaKerField)):
                continue
            own_shape = own_batch_shape(module) if isinstance(module, Kernel) else module.batch_shape
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if name != "active_dims":
                    rest = tensor.shape[len(own_shape) :]
                    chosen = tensor.detach().expand(self.batch_shape + rest).reshape(-1, *rest)[members].clone()
                    is_parameter = isinstance(tensor, nn.Parameter)
                    setattr(module, name, nn.Parameter(chosen, tensor.requires_grad) if is_parameter else chosen)
            if isinstance(module, Kernel):
                module.batch_shape = members.shape
        return kernel
