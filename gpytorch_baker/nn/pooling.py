"""From the output of any network to one embedding for each input."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.host import BatchNorm, unwrapped

Pooling = str | Callable[[Any], Tensor]
EMBEDDING_KEYS = ("sentence_embedding", "image_embeds", "text_embeds")
STATE_KEYS = ("last_hidden_state", "token_embeddings")


def pooled_output(module: Any, x: Any, pooling: Pooling) -> Any:
    """Call ``module`` on a tensor, a tuple of arguments or a dict of keywords. See ``BatchNormExtractor.on``."""
    module, x = unwrapped(module), x[0] if isinstance(x, tuple) and len(x) == 1 else x
    x = _padded_on_the_right(x) if isinstance(x, dict) and not callable(pooling) else x
    args, keywords = ((), x) if isinstance(x, dict) else (x if isinstance(x, tuple) else (x,), {})
    if hasattr(module, "forward_features") and hasattr(module, "forward_head"):  # timm: leave out the classifier
        output = module.forward_features(*args, **keywords)
        if pooling == "auto":
            return module.forward_head(output, pre_logits=True)
        if callable(pooling) and getattr(module, "output_fmt", None) == "NHWC":
            output = output.movedim(-1, 1)
    elif isinstance(module, nn.RNNBase) and not module.batch_first:
        states, last = module(args[0].transpose(0, 1))
        output = states.transpose(0, 1), last
    else:
        output = module(*args, **keywords) if _binds(module, args, keywords) else module(dict(keywords))
    if callable(pooling):
        return pooling(output)
    pooler = getattr(module, "pooler", None)  # a linear layer in it is seldom trained to give embeddings
    has_linear = isinstance(pooler, nn.Module) and any(isinstance(part, nn.Linear) for part in pooler.modules())
    states = _chosen(output, (*EMBEDDING_KEYS, *["pooler_output"] * (not has_linear)) if pooling == "auto" else ())
    if not isinstance(states, Tensor) or not states.is_floating_point():
        return states
    states = states.to(torch.promote_types(states.dtype, torch.float32))  # a sum in half precision would overflow
    if states.dim() < 3:
        return states
    if not ((isinstance(output, Mapping) and states.dim() == 3) or _has_channels_last(module, states)):
        states = states.movedim(1, -1)
    if states.dim() > 3 and pooling not in ("auto", "mean"):
        raise ValueError(f'pooling="{pooling}" is for sequences, but the backbone gives feature maps. Use "mean".')
    return states.flatten(1, -2).mean(1) if states.dim() > 3 else _over_tokens(states, pooling, args, keywords)


def _binds(module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """False for keywords that the module takes as one dict, as a ``SentenceTransformer`` does."""
    if args or isinstance(module, torch.jit.ScriptModule):
        return True
    required = [p for p in inspect.signature(module.forward).parameters.values() if p.default is p.empty]
    names = [p.name for p in required if p.kind is p.POSITIONAL_OR_KEYWORD]
    return len(names) != 1 or names[0] in keywords


def _padded_on_the_right(x: dict[str, Any]) -> dict[str, Any]:
    """Padding on the left would move the tokens to other positions than they have alone."""
    if not isinstance(mask := x.get("attention_mask"), Tensor) or mask.dim() != 2:
        return x
    places = (torch.arange(mask.size(1), device=mask.device) + (mask != 0).long().argmax(1, True)) % mask.size(1)

    def moved(part: Any) -> Any:
        if not isinstance(part, Tensor) or part.dim() not in (2, 3) or part.size(1) != mask.size(1):
            return part
        return part.gather(1, places if part.dim() == 2 else places.unsqueeze(-1).expand_as(part))

    return {key: moved(part) for key, part in x.items()}


def _chosen(output: Any, pooled: tuple[str, ...]) -> Any:
    """The tensor to pool. Of a dict, that is the first of the keys ``pooled`` that it has, or else its states."""
    if isinstance(output, Mapping):
        for key in (*pooled, *STATE_KEYS):
            if output.get(key) is not None:
                return output[key]
        raise ValueError(
            f"The backbone's output has {list(output)}, and no hidden states. Pass pooling=, a function that chooses "
            "among them; of a Hugging Face model with a task head, pass its base_model."
        )
    if isinstance(output, (tuple, list)):  # a list is a feature map from each stage, and a tuple starts with the states
        return output[-1 if isinstance(output, list) else 0]
    return output


def _has_channels_last(module: nn.Module, states: Tensor) -> bool:
    """Convolutions put the channels first, and other layers last. With both kinds, their widths must tell."""
    first, last = set(), set()
    for layer in module.modules():
        if isinstance(layer, BatchNorm) or hasattr(layer, "kernel_size") and hasattr(layer, "weight"):  # noqa: RUF021
            first.add(getattr(layer, "out_channels", None) or layer.num_features)
        elif isinstance(layer, nn.RNNBase):
            last.add((layer.proj_size or layer.hidden_size) * (1 + layer.bidirectional))
        elif isinstance(layer, (nn.Linear, nn.Embedding)):
            last.add(layer.out_features if isinstance(layer, nn.Linear) else layer.embedding_dim)
    if not (first and last):
        return bool(last) or (not first and states.dim() == 3)
    is_first, is_last = (any(states.size(dim) == width for width in own) for dim, own in ((1, first), (-1, last)))
    if is_first == is_last:
        raise ValueError(
            f"The backbone's output is {tuple(states.shape)}, and its layers do not tell which dimension has the "
            "channels. Pass pooling=, a function from that output to an n x d tensor."
        )
    return is_last


def _over_tokens(states: Tensor, pooling: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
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
