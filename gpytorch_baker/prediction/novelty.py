"""How strange an input is to a batch-normalized model."""

import torch
from gpytorch.likelihoods import Likelihood, SoftmaxLikelihood
from gpytorch.models import GP
from torch import Tensor, nn

from .._utils.checks import check_tensor
from .._utils.host import BatchNorm, replicate
from .._utils.precision import full_precision
from .._utils.protocols import HasExtractor, declares
from .._utils.seeds import generator_for
from ..draws import Draw, random_modules
from .freezing import predict

MAX_ROWS, MAX_ROWS_FOR_DRAWS = 4096, 512
MAX_MOMENTS = 1024
BATCH_SIZE = 64
RIDGE = 0.01
TINY = 1e-30


class NoveltyScore(nn.Module):
    r"""Scores inputs by how unlike the training data they are. Build it after training, and call it on new inputs.

    The score is the larger of two parts. Each is a logarithm, in standard deviations above its mean on ``train_x``.

    - **Statistics.** The input's own batch-norm statistics :math:`s`, the mean and the log spread of each channel
      before each batch-norm layer, are compared with those of the training inputs:
      :math:`(s - \bar s)^T \Sigma^{-1} (s - \bar s)`.
      A training input is compared with the others.
    - **Draws**, for a softmax over three or more classes: the variance over the draws of the logits' direction,
      :math:`\sum_c \mathrm{Var}_k (\ell_{kc} / \|\ell_k\|)`, with the logits :math:`\ell_k` centred over the classes.

    The draws alone would not do: far from all data the GP returns to its mean under every draw, and they agree.

    :param model: A ``DKLBN`` or ``ExactDKLBN`` with its statistics, or any batch-norm network. It is copied.
    :param train_x: Training inputs. A fixed random sample of at most 4,096 is read.
    :param likelihood: The model's, if that is a softmax.

    >>> from gpytorch_baker.models import DKLBN
    >>> from gpytorch_baker.nn import BatchNormExtractor, collect_statistics
    >>> model, x = DKLBN(BatchNormExtractor.mlp(3)), torch.randn(500, 3)
    >>> collect_statistics(model, x)
    >>> NoveltyScore(model, x)(torch.tensor([[0.5, 0.0, -0.5], [30.0, 0.0, 0.0]])) > 3
    tensor([False,  True])
    """

    center: Tensor
    whitening: Tensor
    usual: Tensor
    spread: Tensor

    def __init__(self, model: nn.Module, train_x: Tensor, likelihood: Likelihood | None = None) -> None:
        super().__init__()
        if isinstance(model, GP) and not declares(model, HasExtractor):
            raise TypeError("A novelty score reads a network's statistics. Pass the GP's extractor, with its inputs.")
        if len(check_tensor("train_x", train_x)) < 2:
            raise ValueError(f"train_x must have at least two rows, but has {len(train_x)}. Pass the training inputs.")
        self.model = replicate(model).eval()
        has_classes = isinstance(likelihood, SoftmaxLikelihood) and getattr(model, "num_outputs", 1) > 2
        self.uses_draws = has_classes and bool(random_modules(model))
        x = train_x[torch.randperm(len(train_x), generator=generator_for(0), device="cpu")[:MAX_ROWS]]

        moments = self._moments(x).unique(dim=0)
        scale, center = torch.std_mean(moments, 0, correction=0)
        scale = torch.maximum(scale, 1e-3 * scale.mean()).clamp_min(1e-6)
        standard = (moments - center) / scale
        correlation = standard.mT @ standard / (count := len(moments))
        correlation.diagonal().add_(max(RIDGE, RIDGE * len(scale) / count))
        root = torch.linalg.cholesky(correlation)
        self.register_buffer("center", center)
        self.register_buffer("whitening", torch.linalg.solve_triangular(root, scale.reciprocal().diag(), upper=False))
        parts = self._parts(x[:MAX_ROWS_FOR_DRAWS])
        # A training input is nearer than a new one, since it is in the covariance. Sherman-Morrison leaves it out.
        parts[:, 0] -= ((count - 1 - parts[:, 0].exp()) / count).clamp_min(TINY).log()
        spread, usual = torch.std_mean(parts, 0)
        self.register_buffer("usual", usual)
        self.register_buffer("spread", spread.clamp_min(0.1))

    def forward(self, x: Tensor) -> Tensor:
        """One score for each of the ``n x ...`` inputs, higher for stranger ones. It has no gradient."""
        return ((self._parts(check_tensor("x", x)) - self.usual) / self.spread).amax(-1)

    def _parts(self, x: Tensor) -> Tensor:
        parts = [((self._moments(x) - self.center) @ self.whitening.mT).square().sum(-1)]
        if self.uses_draws:
            logits = predict(self.model, x).draw_means.double()
            directions = nn.functional.normalize(logits - logits.mean(-1, keepdim=True), dim=-1)
            parts.append(directions.var(0, correction=0).sum(-1))
        return torch.stack(parts, -1).clamp_min(TINY).log()

    @torch.no_grad()
    @full_precision()
    def _moments(self, x: Tensor) -> Tensor:
        """Each input's statistics under the first draw, ``n x F``. Of a wide network's, an even selection."""
        network = replicate(self.model.extractor if isinstance(self.model, GP) else self.model, share_tensors=True)
        for module in random_modules(network):
            module.hold()
            module.set_draw(Draw(0, 0))
        seen: list[Tensor] = []
        for layer in network.eval().modules():
            if isinstance(layer, BatchNorm):
                layer.register_forward_pre_hook(lambda layer, args: seen.extend(_own_moments(args[0], layer.eps)))
        pieces = []
        for batch in x.split(BATCH_SIZE):
            network(batch)
            if not seen or any(len(part) != len(batch) for part in seen):
                raise ValueError("A novelty score needs batch-norm layers that get one row for each of n x ... inputs.")
            moments = torch.cat(seen, -1)
            pieces.append(moments[:, :: -(-moments.size(-1) // MAX_MOMENTS)].double())
            seen.clear()
        if not all(piece.isfinite().all() for piece in pieces):
            raise ValueError("The network gives NaN or infinite values on these inputs. Check their scale.")
        return torch.cat(pieces)


def _own_moments(x: Tensor, eps: float) -> list[Tensor]:
    if x.shape[2:].numel() == 1:
        return [x.flatten(1).clone()]  # the next layer may work in place
    variance, mean = torch.var_mean(x.flatten(2), -1)
    return [mean, (variance + eps).log() / 2]
