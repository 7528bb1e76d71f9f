import torch
from torch import Tensor, nn

from .._utils.checks import warn_if_unscaled
from .._utils.parameters import location_and_spread


class Standardize(nn.Module):
    """A fixed first layer, ``(x - center) / scale``, that :func:`~gpytorch_baker.initialize_from_data` sets.

    Until then it changes nothing, and warns if it is trained on unscaled inputs.

    :param num_channels: The size of the standardized dimension.
    :param num_spatial_dims: How many dimensions follow it: 0 for rows, 2 for images.

    >>> layer, x = Standardize(1), torch.tensor([[1958.0], [1962.0]])
    >>> layer.initialize_from_inputs(x, None)
    >>> layer(x).flatten()
    tensor([-1.,  1.])
    """

    center: Tensor
    scale: Tensor
    initialized: Tensor
    keeps_units = False  # whether a start leaves it alone, as in a network that was trained in these units

    def __init__(self, num_channels: int, num_spatial_dims: int = 0) -> None:
        super().__init__()
        shape = (num_channels, *[1] * num_spatial_dims)
        self.register_buffer("center", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        self.register_buffer("initialized", torch.zeros(()))
        self._scale_is_checked = False

    def _columns(self, x: Tensor) -> Tensor:
        return x.movedim(-self.center.dim(), -1).reshape(-1, len(self.center))

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        if self.keeps_units:
            return
        self.center, self.scale = (value.view_as(self.center) for value in location_and_spread(self._columns(x)))
        self.initialized = torch.ones_like(self.initialized)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and torch.is_grad_enabled() and not self._scale_is_checked and not x.is_meta:
            self._scale_is_checked = True
            if not self.initialized:
                warn_if_unscaled(self._columns(x), "A network")
        return (x - self.center) / self.scale
