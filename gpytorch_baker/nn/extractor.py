import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from .._checks import check_count, check_tensor, dtype_of
from .._host import BatchNorm
from ..draws import RandomModule
from . import architectures
from .standardize import Standardize


class BatchNormExtractor(RandomModule):
    r"""A feature extractor whose batch-norm statistics are its random weights (Lewandowski, DKL-BN).

    In training mode it is the network as it stands: each minibatch brings its own :math:`(\mu_B, \sigma_B^2)`. In eval
    mode it uses one of ``num_draws`` sets of statistics, which :func:`collect_statistics` stores after training, so a
    row's features do not depend on the other rows.

    :param network: Any module with batch-norm layers that maps ``n x ...`` to ``n x num_features``.
    :param num_features: The width of its output.
    :param num_draws: How many sets of statistics to store.
    :param input_shape: The shape of one input. With it, inputs are checked, and may be flat rows as well.

    >>> extractor = BatchNormExtractor.conv((1, 8, 8), num_features=2)
    >>> extractor(torch.rand(5, 1, 8, 8)).shape, extractor(torch.rand(3, 5, 64)).shape
    (torch.Size([5, 2]), torch.Size([3, 5, 2]))
    """

    _counters = ("_index", "_collected", "_fingerprint", "_input_ndim")
    means: Tensor
    variances: Tensor
    drawn: Tensor

    def __init__(
        self, network: nn.Module, *, num_features: int, num_draws: int = 32, input_shape: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise TypeError(f"network must be a torch.nn.Module, but got {type(network).__name__}.")
        self.network = network
        self.num_features = check_count("num_features", num_features)
        self.num_draws = check_count("num_draws", num_draws)
        self.input_shape = None if input_shape is None else torch.Size(input_shape)
        layers = self.norm_layers()
        if not layers:
            raise ValueError(
                "The network has no batch norm, so there are no statistics to draw. Add BatchNorm1d, 2d or 3d layers."
            )
        if not all(layer.num_features for layer in layers.values()):
            raise ValueError("The network has lazy layers. Call it on one batch first, so that they know their sizes.")

        # A layer that is in eval mode on its own, or that is in eval mode and cannot learn, was frozen on purpose.
        self._frozen = [
            name
            for name, layer in layers.items()
            if not layer.training
            and (network.training or (layer.affine and not any(p.requires_grad for p in layer.parameters())))
        ]
        like = next(network.parameters(), torch.zeros(()))
        num_channels = sum(layer.num_features for layer in layers.values())
        self.register_buffer("means", like.new_zeros(self.num_draws, num_channels))
        self.register_buffer("variances", like.new_ones(self.num_draws, num_channels))
        self.register_buffer("drawn", torch.tensor([name not in self._frozen for name in layers], device=like.device))
        self._index = self._fingerprint = 0
        self._collected = False
        self._input_ndim = -1 if self.input_shape is None else len(self.input_shape)
        if not network.training:
            self.train()

    @classmethod
    def conv(
        cls, input_shape: Sequence[int], *, num_features: int = 16, pool: bool = True, num_draws: int = 32
    ) -> "BatchNormExtractor":
        """The paper's network: 3 x 3 convolutions with 32 and 64 filters, 100 hidden units, and a linear map.

        :param input_shape: ``(channels, height, width)``
        :param pool: Follow each convolution with 2 x 2 max pooling, which the paper does not.
        """
        network = architectures.conv(input_shape, pool, num_features)
        return cls(network, num_features=num_features, num_draws=num_draws, input_shape=input_shape)

    @classmethod
    def mlp(
        cls, num_dims: int, *, num_features: int = 16, widths: Sequence[int] = (128, 64), num_draws: int = 32
    ) -> "BatchNormExtractor":
        """Linear, batch-norm and ReLU layers of the given ``widths`` for rows of ``num_dims``, then a linear map."""
        network = architectures.mlp(num_dims, widths, num_features)
        return cls(network, num_features=num_features, num_draws=num_draws, input_shape=(num_dims,))

    def norm_layers(self) -> dict[str, BatchNorm]:
        """The network's batch-norm layers by name. Their channels, in this order, are the columns of ``means``."""
        return {name: layer for name, layer in self.network.named_modules() if isinstance(layer, BatchNorm)}

    @property
    def max_draws(self) -> int:
        return self.num_draws

    def redraw(self, seed: int, index: int | None = None) -> None:
        self._index = (self._index + 1 if index is None else index) % self.num_draws

    def hold(self) -> None:
        if not self._held:
            self._check_statistics()
        super().hold()

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        for name in self._frozen:
            self.network.get_submodule(name).eval()
        return self

    def store_statistics(self, means: Tensor, variances: Tensor) -> None:
        """Keep ``num_draws x channels`` statistics, as those of the current weights."""
        self.means, self.variances = means.to(self.means), variances.to(self.variances)
        self._index, self._collected, self._fingerprint = 0, True, self._weights_fingerprint()

    def _weights_fingerprint(self) -> int:
        """The sum of the weights' float32 bit patterns: exact, and the same on any device and in float64."""
        scalings = [b for layer in self.network.modules() if isinstance(layer, Standardize) for b in layer.buffers()]
        tensors = (*self.network.parameters(), *scalings)
        return int(sum(tensor.detach().float().view(torch.int32).sum(dtype=torch.int64) for tensor in tensors))

    def _check_statistics(self) -> None:
        fix = "Call gpytorch_baker.nn.collect_statistics(model, train_x) after training and before predicting."
        if not self._collected:
            raise RuntimeError(f"The batch-norm statistics are missing. {fix}")
        if self._fingerprint != self._weights_fingerprint():
            raise RuntimeError(f"The batch-norm statistics are stale: the weights have changed since. {fix}")

    def leading_shape(self, x: Tensor) -> torch.Size:
        """The dimensions of ``x`` that count inputs."""
        shape = self.input_shape
        if shape is None:
            return x.shape[: max(x.dim() - self._input_ndim, 1) if self._input_ndim >= 0 else 1]
        if x.dim() > len(shape) and x.shape[x.dim() - len(shape) :] == shape:
            return x.shape[: x.dim() - len(shape)]
        if x.dim() > 1 and x.size(-1) == shape.numel():
            return x.shape[:-1]
        flat = f" or n x {shape.numel()}" if len(shape) > 1 else " (that many columns)"
        raise ValueError(
            f"The extractor expects inputs of shape n x {' x '.join(map(str, shape))}{flat}, but got "
            f"{tuple(x.shape)}. Reshape them, or build the extractor for their shape."
        )

    def row_dim(self, x: Tensor) -> int:
        return len(self.leading_shape(x)) - 1

    def forward(self, x: Tensor) -> Tensor:
        """Map ``... x n x input_shape`` to ``... x n x num_features``."""
        takes_floats = isinstance(x, Tensor) and (x.is_floating_point() or self.input_shape is not None)
        is_autocast = isinstance(x, Tensor) and not x.is_meta and torch.is_autocast_enabled(x.device.type)
        check_tensor("The extractor's input", x, dtype_of(self.network) if takes_floats and not is_autocast else None)
        leading = self.leading_shape(x)
        rows = x.reshape(math.prod(leading), *(self.input_shape or x.shape[len(leading) :]))
        features = self._on_batch_statistics(rows) if self.training else self._on_stored_statistics(rows)
        if not isinstance(features, Tensor) or features.shape != (len(rows), self.num_features):
            got = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ValueError(
                f"The network must map {len(rows)} inputs to a {len(rows)} x {self.num_features} tensor "
                f"(num_features), but gave {got}. Correct num_features; for batches of inputs, pass input_shape."
            )
        self._input_ndim = rows.dim() - 1
        return features.reshape(*leading, self.num_features)

    def _on_batch_statistics(self, rows: Tensor) -> Tensor:
        if len(rows) < 2:
            raise ValueError(
                f"Batch norm needs at least two rows in a training batch, but got {len(rows)}. Pass drop_last=True to "
                "the DataLoader, or use gpytorch_baker.predict to predict."
            )
        features = self.network(rows)
        if torch.is_grad_enabled():  # layers that train in eval mode are frozen, however they got there
            self.drawn = self.drawn.new_tensor([layer.training for layer in self.norm_layers().values()])
        return features

    def _on_stored_statistics(self, rows: Tensor) -> Tensor:
        if not self._held:
            self._check_statistics()
        self.warn_of_single_draw()
        layers = self.norm_layers()
        sizes = [layer.num_features for layer in layers.values()]
        statistics = {}
        for field, values in (("running_mean", self.means), ("running_var", self.variances)):
            for name, value in zip(layers, values[self._index].split(sizes), strict=True):
                statistics[f"{name}.{field}".lstrip(".")] = value
        if any(layer.training for layer in layers.values()):
            raise RuntimeError("The extractor is in eval mode, but a batch-norm layer in it is not. Call model.eval().")
        return functional_call(self.network, statistics, (rows,), tie_weights=False)
