"""Smooth random functions of BaKer features."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from .._utils.checks import check_columns, check_count, warn_if_unscaled
from .._utils.parameters import fit_to, location_and_spread
from .._utils.precision import checked_input, full_precision
from .._utils.seeds import normal_like
from ..bridge import Bridge
from ..linalg.fourier import fourier_features

FIRST_LENGTHSCALE = 0.7  # in standard deviations of the inputs, times the root of their dimension
FIRST_WEIGHT_SCALE = 0.1  # of the weights' posterior, whose prior has scale 1

_shared = threading.local()  # `values`: what each field has given for each input, within `sharing_field_values`


class BaKerField(gpytorch.Module):
    r"""A smooth random function that starts at zero. It can move a kernel's inputs, or scale an amplitude or a noise.

    .. math:: g(x) = \Phi\big((x - c) / \ell\big) A, \qquad A = G \odot W

    :math:`\Phi` is the mapping of :class:`~gpytorch_baker.kernels.BaKerKernel`, with random frequencies. The weights
    :math:`W` have a standard Normal prior and a Normal posterior. Each has a gain in :math:`G`, learned from zero,
    as in automatic relevance determination: a feature is used only if it gains more likelihood than it costs in KL,
    and an unused one costs nothing. Both KL terms add themselves to GPyTorch's objectives.

    It maps ``... x n x num_dims`` to ``... x n x num_outputs``. ``initialize_from_data`` sets :math:`c` and
    :math:`\ell`.

    :param num_pairs: The number of frequency pairs, :math:`M`.
    :param batch_shape: The shape of a batch of independent fields.
    :param random_weights: If False, :math:`A` is a plain parameter, with no prior.
    :param scales_inputs: If False, there is no :math:`c` and no :math:`\ell`, since the caller has applied its own.
    :param options: For the :class:`~gpytorch_baker.bridge.Bridge` of the frequencies.
    :ivar training_dtype: If set, the features have this dtype in training mode. In a float64 model, float32 saves
        time. Its rounding only moves the function a little, so a kernel matrix stays positive definite.
    :ivar ignored_dims: Columns that it does not read, such as the codes of groups.

    >>> field = BaKerField(2, 3)
    >>> field(torch.randn(5, 2)).count_nonzero().item()
    0
    >>> field.part(0, 2)(torch.randn(5, 2)).shape
    torch.Size([5, 2])
    """

    center: Tensor | None
    initialized: Tensor | None
    raw_lengthscale: Tensor | None
    raw_displacement: Tensor | None  # a plain A. Only warps have one, and programs find it by this name
    gain: Tensor | None
    training_dtype: torch.dtype | None = None
    ignored_dims: Sequence[int] = ()
    _scale_is_checked = False

    def __init__(
        self,
        num_dims: int,
        num_outputs: int = 1,
        *,
        num_pairs: int = 16,
        batch_shape: Sequence[int] = (),
        random_weights: bool = True,
        scales_inputs: bool = True,
        initial_scale: float = 0.01,
        **options: Any,
    ) -> None:
        super().__init__()
        shape = check_count("num_pairs", num_pairs), check_count("num_dims", num_dims)
        bridge = Bridge(shape, batch_shape=batch_shape, initial_scale=initial_scale, **options)
        self._build(bridge, check_count("num_outputs", num_outputs), random_weights, scales_inputs)

    def _build(self, bridge: Bridge, num_outputs: int, random_weights: bool, scales_inputs: bool) -> None:
        (self.num_pairs, self.num_dims), self.num_outputs, self.bridge = bridge.shape, num_outputs, bridge
        batch_shape, shape = bridge.batch_shape, (2 * self.num_pairs, num_outputs)

        def zeros(is_used: bool, *shape: int) -> Any:
            return nn.Parameter(torch.zeros(*batch_shape, *shape)) if is_used else None

        self.register_parameter("raw_lengthscale", zeros(scales_inputs, 1, self.num_dims))
        self.register_buffer("center", torch.zeros(*batch_shape, 1, self.num_dims) if scales_inputs else None)
        self.register_buffer("initialized", torch.zeros(batch_shape) if scales_inputs else None)
        self.register_parameter("raw_displacement", zeros(not random_weights, *shape))
        self.register_parameter("gain", zeros(random_weights, *shape))
        if random_weights:  # a bridge of tied pairs is one Normal for each entry
            posterior = "point" if bridge.posterior == "point" else "full"
            self.weight_bridge = Bridge(
                shape, batch_shape=batch_shape, stationary=True, posterior=posterior, kl_weight=bridge.kl_weight
            )
            self._restart_weights()

    @property
    def batch_shape(self) -> torch.Size:
        return self.bridge.batch_shape

    @property
    def lengthscale(self) -> Tensor | None:
        r""":math:`\ell`, in the units of the inputs: ``batch_shape x 1 x num_dims``."""
        return None if self.raw_lengthscale is None else self.raw_lengthscale.exp()

    @property
    def weights(self) -> Tensor:
        """:math:`A` under the current draw: ``batch_shape x 2M x num_outputs``."""
        plain = self.raw_displacement
        return self.weight_bridge(None).squeeze(-3) * self.gain if plain is None else plain

    def part(self, start: int, stop: int | None = None) -> "FieldPart":
        """The outputs from ``start`` up to ``stop`` (default: only one). Parts share the frequencies, and their KL."""
        stop = start + 1 if stop is None else stop
        if not 0 <= start < stop <= self.num_outputs:
            raise ValueError(f"The field has {self.num_outputs} outputs, so it has none from {start} up to {stop}.")
        return FieldPart(self, start, stop)

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        """Start again at zero, on the scale of ``x``. :func:`~gpytorch_baker.initialize_from_data` calls this."""
        if self.raw_lengthscale is not None and self.center is not None and self.initialized is not None:
            location, spread = location_and_spread(self._check(x))
            self.center, self.initialized = fit_to(location, self.center).clone(), torch.ones_like(self.initialized)
            if self.raw_lengthscale.requires_grad:
                lengthscale = FIRST_LENGTHSCALE * self.num_dims**0.5 * fit_to(spread, self.center)
                self.raw_lengthscale.data.copy_(lengthscale.log())
        self._restart_weights()

    def _restart_weights(self) -> None:
        for parameter in (self.raw_displacement, self.gain):
            if parameter is not None:
                parameter.data.zero_()
        if self.gain is not None:  # with zero locations too, neither they nor the gains would have a gradient
            bridge: Any = self.weight_bridge
            bridge.loc.data.copy_(FIRST_WEIGHT_SCALE * normal_like(bridge.loc))
            if bridge.raw_scale is not None:
                bridge.raw_scale.data.fill_(FIRST_WEIGHT_SCALE).log_()

    def _check(self, x: Tensor) -> Tensor:
        x = checked_input(self, x, self.bridge.noise.dtype)
        x = x.unsqueeze(-1) if x.dim() == 1 else x
        check_columns(x, self.num_dims, type(self).__name__)
        return x

    def forward(self, x: Tensor) -> Tensor:
        values = getattr(_shared, "values", {})
        if (id(self), id(x)) not in values:
            values[id(self), id(x)] = self._evaluate(self._check(x)), x  # holding x keeps its id from being reused
        return values[id(self), id(x)][0]

    def _evaluate(self, x: Tensor) -> Tensor:
        if self.center is not None and self.raw_lengthscale is not None and self.initialized is not None:
            x = (x - self.center) / self.raw_lengthscale.exp()
            if self.training and torch.is_grad_enabled() and not self._scale_is_checked and not x.is_meta:
                self._scale_is_checked = True
                if not self.initialized.all():
                    warn_if_unscaled(x, type(self).__name__)
        if self.ignored_dims:
            x = x * x.new_tensor([j not in self.ignored_dims for j in range(self.num_dims)])
        dtype = self.training_dtype if self.training and self.training_dtype else x.dtype
        with full_precision():
            features = fourier_features(x.to(dtype), self.bridge(None).to(dtype), 1.0)
            return (features @ (self.weights * self.num_pairs**-0.5).to(dtype)).to(x.dtype)


class FieldPart(nn.Module):
    """Some outputs of a field. :meth:`BaKerField.part` makes these."""

    def __init__(self, field: BaKerField, start: int, stop: int) -> None:
        super().__init__()
        self.field, self.start, self.num_dims, self.num_outputs = field, start, field.num_dims, stop - start

    @property
    def batch_shape(self) -> torch.Size:
        return self.field.batch_shape

    def forward(self, x: Tensor) -> Tensor:
        return self.field(x).narrow(-1, self.start, self.num_outputs)


Field = BaKerField | FieldPart


def check_field(field: Any, num_dims: int, num_outputs: int, options: dict[str, Any]) -> Field:
    """Require a field of these sizes, and none of the ``options`` that would have built another."""
    if not isinstance(field, (BaKerField, FieldPart)):
        raise TypeError(f"field must be a BaKerField or a part of one, but got {type(field).__name__}.")
    if (field.num_dims, field.num_outputs) != (num_dims, num_outputs):
        raise ValueError(
            f"field must map {num_dims} columns to {num_outputs}, but maps {field.num_dims} to {field.num_outputs}. "
            "Pass some of its outputs: field.part(start, stop)."
        )
    if options:
        raise TypeError(f"With field=, {', '.join(options)} would have no effect. Give that to the BaKerField.")
    return field


@contextmanager
def sharing_field_values() -> Iterator[None]:
    """Within a block that changes no parameter and no draw, run each field only once on each tensor."""
    outer, _shared.values = vars(_shared).get("values"), {}
    try:
        yield
    finally:
        del _shared.values
        if outer is not None:
            _shared.values = outer
