"""Spectral normalization that leaves the user's network as it is."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._utils.checks import check_positive
from .._utils.host import BatchNorm, replicate
from .._utils.parameters import bit_sum
from .._utils.precision import full_precision
from .._utils.rows import takes_indices
from .._utils.seeds import seeded

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
NUM_FIRST_ITERATIONS = 50


class SpectralBound(nn.Module):
    r"""Bounds the Lipschitz constant of each linear, convolutional and batch-norm layer of a network, as DUE does.

    .. math:: \hat W = W / \max(1, \sigma / c)

    For a linear map, :math:`\sigma = \|W v\|` is a power-iteration estimate of its operator norm; for a convolution
    that is the norm on inputs of the size that it gets. For batch norm it is the largest :math:`|\gamma| / s`, with
    the running standard deviation :math:`s`. The vectors :math:`v` and the variances are this module's state.

    :param bound: :math:`c`
    :param input_shape: The shape of one input of the network, if that has convolutions.

    >>> network = nn.Sequential(nn.Linear(1, 1))
    >>> _ = nn.init.constant_(network[0].weight, 8.0)
    >>> SpectralBound(network, 2.0, None)(network)["0.weight"].item()
    2.0
    """

    weights_seen: Tensor

    def __init__(self, network: nn.Module, bound: float, input_shape: Sequence[int] | None) -> None:
        super().__init__()
        self.bound = check_positive("spectral_bound", bound, "None")
        shapes = _convolution_inputs(network, input_shape)
        self.names: list[str] = []
        for name, layer in network.named_modules():
            if isinstance(layer, (nn.Linear, BatchNorm, *CONVOLUTIONS)):
                self.register_buffer(f"probe{len(self.names)}", _first_probe(name, layer, shapes.get(name)))
                self.names.append(name)
        self.register_buffer("weights_seen", torch.tensor(0, device=next(network.parameters()).device))
        self.update(network, NUM_FIRST_ITERATIONS)

    @full_precision()
    def update(self, network: nn.Module, num_iterations: int = 1) -> None:
        """If the weights have changed, go on with the power iteration and note the running variances.

        So calls between two optimizer steps see the same function.
        """
        weights = bit_sum(network.parameters())
        if weights == self.weights_seen:
            return
        with torch.inference_mode(False), torch.enable_grad():
            self.weights_seen = self.weights_seen.new_tensor(weights)
            for i, name in list(enumerate(self.names)) * num_iterations:
                setattr(self, f"probe{i}", _next_probe(network.get_submodule(name), self.get_buffer(f"probe{i}")))

    @full_precision()
    def forward(self, network: nn.Module) -> dict[str, Tensor]:
        """The bounded weights by name, differentiable in the network's own."""
        weights = {}
        for i, name in enumerate(self.names):
            layer, probe = network.get_submodule(name), self.get_buffer(f"probe{i}")
            weight = layer.get_parameter("weight")
            if isinstance(layer, BatchNorm):
                norm = (weight * (probe + layer.eps).rsqrt()).abs().max()
            else:
                norm = _apply(layer, weight, probe).norm()
            weights[f"{name}.weight".lstrip(".")] = weight / (norm / self.bound).clamp_min(1)
        return weights


def _apply(layer: nn.Module, weight: Tensor, x: Tensor) -> Tensor:
    """The linear part of ``layer``."""
    if not isinstance(layer, CONVOLUTIONS):
        return functional.linear(x, weight)
    convolve = getattr(functional, f"conv{weight.dim() - 2}d")
    return convolve(x, weight, None, layer.stride, layer.padding, layer.dilation, layer.groups)


def _first_probe(name: str, layer: nn.Module, shape: torch.Size | None) -> Tensor:
    weight = layer.weight
    if (
        not isinstance(weight, nn.Parameter)
        or getattr(layer, "running_var", True) is None
        or getattr(layer, "padding_mode", "zeros") != "zeros"
    ):
        raise ValueError(
            f"spectral_bound cannot bound the layer '{name}'. It needs plain weights, zero padding, and batch norm "
            "with affine=True and track_running_stats=True."
        )
    if isinstance(layer, BatchNorm):
        return torch.ones_like(weight)
    if isinstance(layer, CONVOLUTIONS) and shape is None:
        raise ValueError(f"The convolution '{name}' never runs, so spectral_bound cannot bound it. Remove it.")
    probe = torch.randn(1, *(shape or weight.shape[1:]), dtype=weight.dtype, device=weight.device)
    return probe / probe.norm()


def _next_probe(layer: nn.Module, probe: Tensor) -> Tensor:
    if isinstance(layer, BatchNorm):
        return layer.get_buffer("running_var").clone()
    start = probe.clone().requires_grad_()
    (image,) = torch.autograd.grad(_apply(layer, layer.get_parameter("weight").detach(), start).square().sum(), start)
    return torch.where(image.norm() > 0, image / image.norm(), probe)  # a zero weight must not erase the vector


def _convolution_inputs(network: nn.Module, input_shape: Sequence[int] | None) -> dict[str, torch.Size]:
    """The shape of one input of each convolution, from a trial run of a copy."""
    shapes: dict[str, torch.Size] = {}
    if not any(isinstance(layer, CONVOLUTIONS) for layer in network.modules()):
        return shapes
    if input_shape is None:
        raise ValueError("The norm of a convolution depends on its input's size. Pass input_shape with spectral_bound.")
    trial = replicate(network).train()
    for name, layer in trial.named_modules():
        if isinstance(layer, CONVOLUTIONS):
            layer.register_forward_pre_hook(lambda _, args, name=name: shapes.update({name: args[0].shape[1:]}))
    has_tokens = takes_indices(trial)
    with torch.no_grad(), seeded(0):
        trial(next(trial.parameters()).new_zeros(2, *input_shape, dtype=torch.long if has_tokens else None))
    return shapes
