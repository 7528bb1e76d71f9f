"""Any network as a map from inputs to one embedding for each."""

from typing import Any

import torch
from torch import Tensor, nn

from .._utils.batches import count_rows, map_tensors, tensors_of
from .._utils.checks import check_option, check_positive, check_tensor, dtype_of
from .._utils.host import BatchNorm, replicate
from .._utils.precision import backbone_precision
from .._utils.seeds import generator_for
from .._utils.source import Source
from .pooling import Pooling, pooled_output
from .sequences import for_each_length

BACKBONE_FACTOR = 0.01


class Embeddings(Tensor):
    """What a backbone has given. The class stays through indexing and batching, and makes an extractor skip it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:  # torch's own needs more of a subclass
        return self.detach().clone()


class Backbone(nn.Module):
    """Calls a network, and pools its output. See :meth:`BatchNormExtractor.on` for the arguments.

    >>> tokens, mask = torch.tensor([[1, 2, 0]]), torch.tensor([[1, 1, 0]])
    >>> class Encoder(nn.Module):
    ...     def forward(self, input_ids, attention_mask):
    ...         return {"last_hidden_state": input_ids.unsqueeze(-1).float()}
    >>> Backbone(Encoder())({"input_ids": tokens, "attention_mask": mask})
    tensor([[1.5000]])
    """

    takes_sequences = False  # whether its inputs come from ``pad_sequences``

    def __init__(self, module: nn.Module, pooling: Pooling = "auto", trainable: bool = False) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"The backbone must be a torch.nn.Module, but got {type(module).__name__}.")
        if not callable(pooling):
            check_option("pooling", pooling, ("auto", "mean", "cls", "last"))
        if any(isinstance(layer, BatchNorm) and layer.running_mean is None for layer in module.modules()):
            raise ValueError(
                "A batch-norm layer of the backbone has track_running_stats=False, so an embedding would depend on the "
                "rest of its batch. Use BatchNormExtractor(network, num_features=...), which draws its statistics."
            )
        if not trainable or not any(parameter.requires_grad for parameter in module.parameters()):
            module.requires_grad_(trainable)
        self.module, self.pooling, self.trainable = module, pooling, trainable
        self.train()

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode and self.trainable)
        for layer in self.modules():
            if isinstance(layer, BatchNorm):
                layer.eval()
        return self

    def forward(self, x: Any) -> Tensor:
        """``n x d``, for a tensor, a tuple of arguments or a dict of keywords."""
        count, x = count_rows(x), map_tensors(self._converted, x)
        needs_gradient = self.trainable or any(part.requires_grad for part in tensors_of(x))
        with torch.set_grad_enabled(torch.is_grad_enabled() and needs_gradient), backbone_precision():
            embeddings = for_each_length(self._of_sequences, x) if self.takes_sequences else self._embeddings(x)
        if not isinstance(embeddings, Tensor) or embeddings.dim() != 2 or embeddings.size(0) != count:
            got = tuple(embeddings.shape) if isinstance(embeddings, Tensor) else type(embeddings).__name__
            raise ValueError(
                f"The backbone must give an embedding for each of {count} inputs, but its pooled output is {got}. Pass "
                "pooling=, a function from its output to an n x d tensor; for one input, pass x[None]."
            )
        return check_tensor("The backbone's output", embeddings, in_step=self.training)

    def embed(self, x: Any, *, verbose: bool = False) -> Tensor:
        """In eval mode and a batch at a time, also for a dataset. It has a gradient only if ``x`` has."""
        backbone = replicate(self, share_tensors=True).eval() if self.training else self
        with torch.set_grad_enabled(torch.is_grad_enabled() and any(part.requires_grad for part in tensors_of(x))):
            return torch.cat([backbone(batch) for batch, _ in Source(x, True).epoch(generator_for(0), verbose)])

    def _embeddings(self, x: Any) -> Any:
        return pooled_output(self.module, x, self.pooling)

    def _of_sequences(self, x: Tensor) -> Any:
        """torch's recurrent layers have the channels last."""
        return self._embeddings(x.mT if isinstance(self.module, nn.RNNBase) else x)

    def _converted(self, part: Tensor) -> Tensor:
        part = check_tensor("The backbone's input", part, in_step=self.training)
        like = next(self.module.parameters(), None)
        if like is None:
            return part
        return part.to(like.device, dtype_of(self.module) if part.is_floating_point() else None)


def is_untrained(module: nn.Module) -> bool:
    """Whether it has layers, and all are as torch or a library starts them.

    That is: a norm's weights are equal, and any other's lie within torch's first bound, or beside a bias of zero.
    """
    signs = []
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            signs += [part.abs().max() > 1.01 * layer.hidden_size**-0.5 for part in layer.parameters()]
        elif isinstance(weight := getattr(layer, "weight", None), Tensor) and weight.is_floating_point():
            if weight.dim() == 1:
                signs.append(weight.max() > weight.min())
            elif isinstance(bias := getattr(layer, "bias", None), Tensor):
                signs.append(bias.any() & (weight.abs().max() > 1.01 * weight[0].numel() ** -0.5))
    return bool(signs) and not any(signs)


def center_and_scale(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of ``n x d`` embeddings, and their root mean square distance from it."""
    variances, center = torch.var_mean(embeddings, 0, correction=0)
    return center, variances.sum().sqrt().where(variances.any(), 1)


def about_unit_length(deviations: Tensor, scale: Tensor) -> Tensor:
    r""":math:`e / \sqrt{(s^2 + \|e\|^2) / 2}`, which unlike a normalized embedding loses nothing."""
    deviations = deviations / scale
    return deviations / ((1 + (deviations * deviations).sum(-1, keepdim=True)) / 2).sqrt()


def parameter_groups(model: nn.Module, lr: float, backbone_factor: float = BACKBONE_FACTOR) -> list[dict[str, Any]]:
    """The trainable parameters of ``model`` for an optimizer: at ``lr``, but a backbone's at ``backbone_factor * lr``.

    >>> from gpytorch_baker.nn import BatchNormExtractor
    >>> extractor = BatchNormExtractor.on(nn.Linear(3, 8), trainable=True)
    >>> [group["lr"] for group in torch.optim.Adam(parameter_groups(extractor, 0.01)).param_groups]
    [0.01, 0.0001]
    """
    lower = check_positive("backbone_factor", backbone_factor, "the default")
    slow = {p for part in model.modules() if isinstance(part, Backbone) for p in part.parameters()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [parameter for parameter in trained if parameter not in slow], "lr": lr},
        {"params": [parameter for parameter in trained if parameter in slow], "lr": lower * lr},
    ]
