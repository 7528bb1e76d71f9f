"""Some of the outputs of a model."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from gpytorch.means import Mean
from torch import nn

from .._utils.host import own_batch_shape
from ..bridge import Bridge
from ..nn import BaKerField
from ..posteriors.batched import expand


def keep_outputs(model: Any, batch_shape: torch.Size, indices: list[int]) -> torch.Size:
    """Cut down a copy of a model whose outputs end its ``batch_shape``. Returns the batch shape that is left."""
    index = indices if len(indices) > 1 else indices[0]
    kept = torch.empty(batch_shape)[..., index].shape
    for part in model.modules():
        tensors = dict((*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)))
        tensors.pop("active_dims", None)
        is_batched = all(tensor.shape[: len(batch_shape)] == batch_shape for tensor in tensors.values())
        is_batched &= not isinstance(part, Kernel) or own_batch_shape(part) == batch_shape
        if not (is_batched and isinstance(part, (Kernel, Mean, Bridge, BaKerField, HomoskedasticNoise))):
            continue
        for name, tensor in tensors.items():
            chosen = tensor.detach()[(*[slice(None)] * (len(batch_shape) - 1), index)].clone()
            setattr(
                part, name, nn.Parameter(chosen, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else chosen
            )
        if isinstance(part, Kernel) or "batch_shape" in vars(part):
            part.batch_shape = kept  # type: ignore[misc]

    def of_inputs(x: torch.Tensor) -> torch.Tensor:
        return expand(x, batch_shape)[..., index, :, :]

    model.set_train_data(of_inputs(model.train_inputs[0]), model.train_targets[..., index, :], strict=False)
    if model._original_train_inputs is not None:
        model._original_train_inputs = of_inputs(model._original_train_inputs)
    if isinstance(model.likelihood, FixedNoiseGaussianLikelihood):
        model.likelihood.noise_covar.noise = model.likelihood.noise_covar.noise[..., index, :]
    if hasattr(model, "outcome_transform"):
        model.outcome_transform = model.outcome_transform.subset_output(indices)
    return kept
