"""A pretrained network, with a small head that carries the draws."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.batches import count_rows
from .._utils.checks import check_count, check_positive
from .backbone import Backbone, Embeddings
from .extractor import BatchNormExtractor

BACKBONE_FACTOR = 0.01


class BackboneExtractor(BatchNormExtractor):
    r"""What :meth:`BatchNormExtractor.on` returns. For an embedding :math:`e`, its features are

    .. math:: \mathrm{BN}(W z), \qquad z = \frac{e - \bar e}{\sqrt{(s^2 + \| e - \bar e \|^2) / 2}}

    So :math:`z` has about unit length, and unlike a normalized embedding it loses nothing.
    :func:`~gpytorch_baker.initialize_from_data` sets the mean :math:`\bar e` and the root mean square distance
    :math:`s` from it, and starts :math:`W z` as the principal components. :math:`W` takes its width from the first
    embeddings, or from a loaded state.
    """

    center: Tensor
    scale: Tensor
    network: Any

    def __init__(self, backbone: Backbone, *, num_features: int, **options: Any) -> None:
        head = nn.Sequential(nn.Linear(1, check_count("num_features", num_features), bias=False))
        head.append(nn.BatchNorm1d(num_features))
        like = next(backbone.parameters(), torch.zeros(()))
        head.to(like.device, torch.promote_types(like.dtype, torch.float32))
        super().__init__(head, num_features=num_features, **options)
        self.backbone = backbone
        self.register_buffer("center", self.means.new_zeros(0))
        self.register_buffer("scale", self.means.new_ones(()))

    def _set_width(self, width: int) -> None:
        linear = self.network[0]
        with torch.inference_mode(False):  # the parameter stays the same object, which an optimizer may hold already
            linear.in_features, self.center = width, self.center.new_zeros(width)
            linear.weight.data = linear.weight.new_empty(self.num_features, width)
            linear.reset_parameters()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        if not len(self.center) and (width := len(state.get(f"{prefix}center", ()))):
            self._set_width(width)
        super()._load_from_state_dict(state, prefix, *args)

    def embed(self, x: Any, *, verbose: bool = False) -> Embeddings:
        """The backbone's embeddings in eval mode, ``n x d``. The extractor and its model take them for ``x``.

        :param x: Inputs, or a ``Dataset`` or ``DataLoader`` of them, which is read in order.
        :param verbose: Show a progress bar.
        """
        if isinstance(x, Embeddings):
            return x
        return self._checked_width(self.backbone.embed(x, verbose=verbose)).as_subclass(Embeddings)

    def detach_backbone(self) -> Backbone:
        """Take the backbone out, so that the extractor's inputs are embeddings. Its statistics stay valid."""
        is_current = bool(self._collected) and not self._is_stale()
        backbone, self.backbone = self.backbone, Backbone(nn.Identity())
        if is_current:
            self.store_statistics(self.means, self.variances)
        return backbone

    def input_embedder(self) -> Callable[[Any], Tensor]:
        return self.embed

    def _checked_width(self, embeddings: Tensor) -> Tensor:
        if not len(self.center):
            self._set_width(embeddings.size(-1))
        if embeddings.size(-1) != len(self.center):
            raise ValueError(
                f"These embeddings have {embeddings.size(-1)} entries, but the first ones had {len(self.center)}. Give "
                "inputs of the same size, or a pooling that does not depend on it."
            )
        return embeddings.to(self.center)

    def normalized(self, x: Any) -> Tensor:
        """:math:`z`, ``n x d``."""
        embeddings = x.as_subclass(Tensor).flatten(0, -2) if isinstance(x, Embeddings) else self.backbone(x)
        deviations = (self._checked_width(embeddings) - self.center) / self.scale
        return deviations / ((1 + (deviations * deviations).sum(-1, keepdim=True)) / 2).sqrt()

    def _rows(self, x: Any) -> Tensor:
        return self.normalized(x)

    def leading_shape(self, x: Any) -> torch.Size:
        return x.shape[:-1] if isinstance(x, Embeddings) else torch.Size([count_rows(x)])

    @torch.no_grad()
    def initialize_from_inputs(self, x: Any, y: Tensor | None) -> None:
        embeddings, (linear, norm) = self.embed(x), self.network
        variances, self.center = torch.var_mean(embeddings.as_subclass(Tensor), 0, correction=0)
        self.scale = variances.sum().sqrt().where(variances.any(), 1)
        z = self.normalized(embeddings)
        components = torch.svd_lowrank(z, min(self.num_features, *z.shape), niter=4)[2].mT
        linear.weight.zero_()[: len(components)] = components
        variance, mean = torch.var_mean(linear(z), 0, correction=0)
        norm.weight.copy_((variance + norm.eps).sqrt())  # so that the draws scatter around the components themselves
        norm.bias.copy_(mean)


def parameter_groups(model: nn.Module, lr: float, backbone_factor: float = BACKBONE_FACTOR) -> list[dict[str, Any]]:
    """The trainable parameters of ``model`` for an optimizer: at ``lr``, but a backbone's at ``backbone_factor * lr``.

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
