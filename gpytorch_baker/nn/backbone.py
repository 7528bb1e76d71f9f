"""Any network as a map from inputs to one embedding for each."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.batches import count_rows, map_tensors, tensors_of
from .._utils.checks import check_option, check_positive, check_tensor, dtype_of
from .._utils.host import BatchNorm, replicate
from .._utils.precision import backbone_precision
from .._utils.seeds import generator_for
from .._utils.source import Source

Pooling = str | Callable[[Any], Tensor]
EMBEDDING_KEYS = ("sentence_embedding", "image_embeds", "text_embeds")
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
            embeddings = self._embeddings(x)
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

    def _converted(self, part: Tensor) -> Tensor:
        part = check_tensor("The backbone's input", part, in_step=self.training)
        like = next(self.module.parameters(), None)
        if like is None:
            return part
        return part.to(like.device, dtype_of(self.module) if part.is_floating_point() else None)

    def _embeddings(self, x: Any) -> Any:
        args, keywords = ((), x) if isinstance(x, dict) else (x if isinstance(x, tuple) else (x,), {})
        module: Any = self.module
        if hasattr(module, "forward_features") and hasattr(module, "forward_head"):  # timm: leave out the classifier
            output = module.forward_features(*args, **keywords)
            if self.pooling == "auto":
                return module.forward_head(output, pre_logits=True)
            output = output.movedim(-1, 1) if getattr(module, "output_fmt", None) == "NHWC" else output
        else:
            output = module(*args, **keywords)
        if callable(self.pooling):
            return self.pooling(output)
        pooler = getattr(module, "pooler", None)  # a linear layer in it is seldom trained to give embeddings
        has_linear = isinstance(pooler, nn.Module) and any(isinstance(part, nn.Linear) for part in pooler.modules())
        pooled = (*EMBEDDING_KEYS, *["pooler_output"] * (not has_linear)) if self.pooling == "auto" else ()
        return _pooled(_chosen(output, pooled), self.pooling, args, keywords)


def _chosen(output: Any, pooled: tuple[str, ...]) -> Any:
    """The tensor to pool. Of a dict, that is the first of the keys ``pooled`` that it has, or else its states."""
    if isinstance(output, Mapping):
        for key in (*pooled, "last_hidden_state", "token_embeddings"):
            if output.get(key) is not None:
                return output[key]
        raise ValueError(
            f"The backbone's output has {list(output)}, and no hidden states. Pass pooling=, a function that chooses "
            "among them; of a Hugging Face model with a task head, pass its base_model."
        )
    if isinstance(output, (tuple, list)):  # a list is a feature map from each stage, and a tuple starts with the states
        return output[-1 if isinstance(output, list) else 0]
    return output


def _pooled(states: Any, pooling: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if not isinstance(states, Tensor) or states.dim() < 3:
        return states
    if states.dim() > 3:
        if pooling not in ("auto", "mean"):
            raise ValueError(f'pooling="{pooling}" is for sequences, but the backbone gives feature maps. Use "mean".')
        return states.flatten(2).mean(-1)
    mask = _mask(states, args, keywords)
    if pooling in ("cls", "last"):  # padding may be on either side
        position = mask.argmax(1) if pooling == "cls" else mask.size(1) - 1 - mask.flip(1).argmax(1)
        return states.take_along_dim(position.view(-1, 1, 1), 1).squeeze(1)
    return states.where(mask.unsqueeze(-1) > 0, 0).sum(1) / mask.sum(1, keepdim=True).clamp_min(1)


def _mask(states: Tensor, args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    """1 for each token that is no padding, ``n x T``."""
    if keywords.get("src_key_padding_mask") is not None:  # torch's own marks the padding
        return (keywords["src_key_padding_mask"] == 0).long()
    if (given := keywords.get("attention_mask")) is not None and given.shape != states.shape[:2]:
        raise ValueError(
            f"The attention_mask is {tuple(given.shape)}, but the backbone's states are {tuple(states.shape)}, so the "
            "padding cannot be left out. Pass pooling=, a function from the backbone's output to an n x d tensor."
        )
    for mask in (given, keywords.get("mask"), *args[1:2]):
        if isinstance(mask, Tensor) and mask.shape == states.shape[:2]:
            return (mask != 0).long()
    return torch.ones_like(states[..., 0], dtype=torch.long)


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
