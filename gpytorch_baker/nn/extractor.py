import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.backward import reenter_in_backward
from .._utils.batches import count_rows
from .._utils.checks import check_count, dtype_of
from .._utils.host import BatchNorm, has_forward_hooks, is_traced, is_transformed, replicate, uncompiled, with_tensors
from .._utils.parameters import bit_sum, fingerprint
from .._utils.precision import backbone_precision, checked_input
from .._utils.protocols import inherits
from .._utils.rows import takes_indices
from ..draws import RandomModule, random_modules
from . import architectures
from .backbone import Backbone, Embeddings, about_unit_length, center_and_scale
from .inducing import LeadingRowStatistics, leading_row_statistics
from .pooling import Pooling
from .sequences import SequenceNetwork
from .spectral import SpectralBound
from .stacked import StackedNetwork, can_stack, run_tiled
from .staleness import InputScale, sources
from .standardize import Standardize

COLLECTED = 2  # the value of `_collected` names the kind of fingerprint


class BatchNormExtractor(RandomModule):
    r"""A feature extractor whose batch-norm statistics are its random weights (Lewandowski, DKL-BN).

    In training mode it is the network as it stands: each minibatch brings its own :math:`(\mu_B, \sigma_B^2)`. In eval
    mode it uses one of ``num_draws`` sets of statistics, which :func:`collect_statistics` stores after training, so a
    row's features do not depend on the other rows.

    A batch-norm layer that you put in eval mode while the network trains, before or after wrapping it, is frozen: it
    keeps its running statistics in every draw, and stays in eval mode until you call its own ``train()``. If the
    whole network is in eval mode, only the layers whose weight has no gradient are frozen.

    :param network: Any module with batch-norm layers that maps ``n x ...`` to ``n x num_features``.
    :param num_features: The width of its output.
    :param num_draws: How many sets of statistics to store.
    :param input_shape: The shape of one input. With it, inputs are checked, and may be flat rows as well.
    :param spectral_bound: A bound, such as 3.0, on the Lipschitz constant of each linear, convolutional and batch-norm
        layer (see :class:`~gpytorch_baker.nn.spectral.SpectralBound`). Convolutions need ``input_shape`` for it.

    >>> extractor = BatchNormExtractor.conv((1, 8, 8), num_features=2)
    >>> extractor(torch.rand(5, 1, 8, 8)).shape, extractor(torch.rand(3, 5, 64)).shape
    (torch.Size([5, 2]), torch.Size([3, 5, 2]))
    """

    _counters = ("_index", "_collected", "_fingerprint", "_input_ndim")
    _upstream: tuple[tuple[nn.Module, ...], int] | None = None  # with their fingerprint
    _trained_on: InputScale | None = None
    means: Tensor
    variances: Tensor

    def __init__(
        self,
        network: nn.Module,
        *,
        num_features: int,
        num_draws: int = 32,
        input_shape: Sequence[int] | None = None,
        spectral_bound: float | None = None,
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
                "The network has no batch norm, so there are no statistics to draw. Add BatchNorm1d, 2d or 3d layers, "
                "or use BatchNormExtractor.on(network)."
            )
        if not all(layer.num_features for layer in layers.values()):
            raise ValueError("The network has lazy layers. Call it on one batch first, so that they know their sizes.")

        like = next(network.parameters(), torch.zeros(()))
        num_channels = sum(layer.num_features for layer in layers.values())
        self.register_buffer("means", like.new_zeros(self.num_draws, num_channels))
        self.register_buffer("variances", like.new_ones(self.num_draws, num_channels))
        self.register_buffer("drawn", like.new_ones(len(layers)))
        self.spectral = None if spectral_bound is None else SpectralBound(network, spectral_bound, input_shape)
        self.stacked: StackedNetwork | None = None
        self._frozen: set[str] = set()
        self._index = self._fingerprint = 0
        self._collected = 0
        self._input_ndim = -1 if self.input_shape is None else len(self.input_shape)
        self.note_frozen_layers()
        if not network.training:
            self.train()

    @classmethod
    def conv(
        cls, input_shape: Sequence[int], *, num_features: int = 16, pool: bool = True, **options: Any
    ) -> "BatchNormExtractor":
        """The paper's network: 3 x 3 convolutions with 32 and 64 filters, 100 hidden units, and a linear map.

        :param input_shape: ``(channels, height, width)``
        :param pool: Follow each convolution with 2 x 2 max pooling, which the paper does not.
        :param options: ``num_draws`` and ``spectral_bound``.
        """
        network = architectures.conv(input_shape, pool, num_features)
        return cls(network, num_features=num_features, input_shape=input_shape, **options)

    @classmethod
    def mlp(
        cls, num_dims: int, *, num_features: int = 16, widths: Sequence[int] = (128, 64), **options: Any
    ) -> "BatchNormExtractor":
        """Linear, batch-norm and ReLU layers of the given ``widths`` for rows of ``num_dims``, then a linear map.

        :param options: ``num_draws`` and ``spectral_bound``.
        """
        network = architectures.mlp(num_dims, widths, num_features)
        return cls(network, num_features=num_features, input_shape=(num_dims,), **options)

    @classmethod
    def sequence(cls, num_channels: int, *, num_features: int = 16, num_draws: int = 32) -> "BatchNormExtractor":
        """Four batch-normalized convolutions along the steps, and their mean and maximum, for sequences of any lengths.

        It takes ``n x num_channels x steps``, or for unequal lengths what :func:`pad_sequences` gives. The padding
        enters neither the statistics nor the pooling.

        >>> from gpytorch_baker.nn import pad_sequences
        >>> BatchNormExtractor.sequence(3)(pad_sequences([torch.randn(3, 20), torch.randn(3, 7)])).shape
        torch.Size([2, 16])
        """
        extractor = cls(SequenceNetwork(num_channels, num_features), num_features=num_features, num_draws=num_draws)
        extractor._input_ndim = 2
        return extractor

    @staticmethod
    def on(
        backbone: nn.Module,
        *,
        num_features: int = 16,
        trainable: bool = False,
        pooling: Pooling = "auto",
        num_draws: int = 32,
    ) -> "BackboneExtractor":
        """Any network, with or without batch norm, followed by a linear map and a batch-norm layer for the draws.

        Its inputs are a tensor, a tuple of arguments, or a dict of keywords. No draw changes the backbone, so a
        prediction runs it once. Its own batch-norm layers keep their running statistics.

        :param num_features: The width of the head's output. That of the backbone's is found by itself.
        :param trainable: Fine-tune the backbone; :func:`~gpytorch_baker.nn.parameter_groups` gives it a lower rate.
            If False, it is put in eval mode and its gradients are switched off. It is not copied.
        :param pooling: Of a tuple the first part is pooled, and of a list the last. ``"auto"`` takes the embedding of a
            timm or Hugging Face model, unless that comes from a linear pooler, as BERT's does; and otherwise the
            ``"mean"``: over the tokens that a mask keeps, or over the pixels. The network's layers tell which
            dimension has the channels.
            ``"cls"`` and ``"last"`` take the first and the last token. A function maps the output to ``n x d``.

        >>> extractor = BatchNormExtractor.on(nn.Conv2d(3, 64, 3), num_features=4)
        >>> images = torch.rand(5, 3, 8, 8)
        >>> torch.equal(extractor(images), extractor(extractor.embed(images)))
        True
        """
        return BackboneExtractor(Backbone(backbone, pooling, trainable), num_features=num_features, num_draws=num_draws)

    def norm_layers(self) -> dict[str, BatchNorm]:
        """The network's batch-norm layers by name. Their channels, in this order, are the columns of ``means``."""
        return {name: layer for name, layer in self.network.named_modules() if isinstance(layer, BatchNorm)}

    @property
    def drawn(self) -> Tensor:
        """For each of :meth:`norm_layers`, whether it is not frozen. The buffer is real, so that it can be averaged."""
        return torch.gt(self.__getattr__("drawn"), 0)  # type: ignore[arg-type]

    @property
    def max_draws(self) -> int:
        return self.num_draws

    def redraw(self, seed: int, index: int | None = None) -> None:
        self._index = (self._index + 1 if index is None else index) % self.num_draws

    def end_draw(self) -> None:
        """In training, each minibatch is a new draw already."""

    def hold(self) -> None:
        if not self._held:
            self.note_frozen_layers()
            self._check_statistics()
        super().hold()

    def accelerate(self) -> None:
        """In a held copy, fold the spectral bound into the weights, and take the fast path if the network allows."""
        if self.spectral is not None:
            for name, weight in self.spectral(self.network).items():
                self.network.get_submodule(name.rpartition(".")[0]).weight = nn.Parameter(weight, requires_grad=False)
            self.spectral = None
        if can_stack(self.network):
            statistics = {self.network.get_submodule(name): pair for name, pair in self._statistics().items()}
            self.stacked = StackedNetwork(self.network, statistics)

    def train(self, mode: bool = True) -> Any:
        self.note_frozen_layers()
        super().train(mode)
        self._set_frozen(self._frozen)
        return self

    def note_frozen_layers(self) -> None:
        """Bring ``drawn`` up to date with the layers' modes, which tell only while the extractor is training.

        If the whole network is in eval mode, as a pretrained one often is, only layers that cannot learn count.
        """
        if self.training and not self._held:
            idle = {name: layer for name, layer in self.norm_layers().items() if not layer.training}
            fixed = {name for name, layer in idle.items() if layer.affine and not layer.weight.requires_grad}
            self._set_frozen(set(idle) if self.network.training else fixed | (self._frozen & set(idle)))

    def _set_frozen(self, names: set[str]) -> None:
        for name in names:
            self.network.get_submodule(name).eval()
        if names != self._frozen:
            with torch.inference_mode(False):
                self._frozen = names
                self.register_buffer("drawn", self.means.new_tensor([n not in names for n in self.norm_layers()]))

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.note_frozen_layers()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.note_frozen_layers()
        self._upstream = self._trained_on = None  # no state holds these
        own = self._frozen  # loading freezes the layers that were frozen then, and unfreezes none
        super()._load_from_state_dict(*args, **kwargs)
        self._frozen = {name for name, drawn in zip(self.norm_layers(), self.drawn.tolist(), strict=True) if not drawn}
        self._set_frozen(self._frozen | own)

    def _options(self) -> str:
        return "" if self.spectral is None else f"spectral_bound={self.spectral.bound}"

    def store_statistics(self, means: Tensor, variances: Tensor, upstream: Sequence[nn.Module] = ()) -> None:
        """Keep ``num_draws x channels`` statistics, as those of the current weights.

        :param upstream: The modules that the inputs have gone through on their way here.
        """
        with torch.inference_mode(False):  # or no state could be loaded into them afterwards
            self.means, self.variances = means.to(self.means, copy=True), variances.to(self.variances, copy=True)
        self._index, self._collected, self.is_trained = 0, COLLECTED, True
        self._fingerprint, self._upstream = _fingerprint([self]), (tuple(upstream), _fingerprint(upstream))

    def _is_stale(self) -> bool:
        if self._collected != COLLECTED:  # release 0.2 summed fewer tensors
            fixed = [layer for layer in self.modules() if isinstance(layer, (Standardize, SpectralBound))]
            fixed += [self.network.get_submodule(name) for name in self._frozen]  # type: ignore[misc]
            buffers = [buffer for layer in fixed for buffer in layer.buffers()]
            return self._fingerprint != bit_sum([*self.network.parameters(), *buffers])
        has_moved = self._upstream is not None and self._upstream[1] != _fingerprint(self._upstream[0])
        return has_moved or self._fingerprint != _fingerprint([self])

    def _check_statistics(self) -> None:
        fix = "Call gpytorch_baker.nn.collect_statistics(model, train_x) after training and before predicting."
        if not self._collected:
            raise RuntimeError(f"The batch-norm statistics are missing. {fix}")
        if self._is_stale():
            raise RuntimeError(f"The batch-norm statistics are stale: weights or buffers have changed. {fix}")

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

    def forward(self, x: Tensor, inducing_inputs: Tensor | None = None) -> Any:
        """Map ``... x n x input_shape`` to ``... x n x num_features``.

        :param inducing_inputs: More inputs, which go through the network in the same pass but do not enter its
            statistics. Their features are then returned too, as the second of a pair.
        """
        rows = self._rows(x)
        num_rows = rows.size(0)  # len would fix the batch size of an exported graph
        joined = rows if inducing_inputs is None else torch.cat([rows, self._rows(inducing_inputs)])
        with backbone_precision():
            output = self._on_batch_statistics(joined, num_rows) if self.training else self._on_current_draw(joined)
        features = self._checked(output, joined.size(0))
        self._input_ndim = rows.dim() - 1
        own = features[:num_rows].reshape(*self.leading_shape(x), self.num_features)
        return own if inducing_inputs is None else (own, features[num_rows:])

    @property
    def has_first_draws(self) -> bool:
        """Whether :meth:`first_draws` equals a call under each draw: nothing else is random, and nothing is added."""
        is_plain = inherits(self, BatchNormExtractor, "forward", "__call__", "redraw") and not has_forward_hooks(self)
        return is_plain and random_modules(self) == [self]

    def first_draws(self, x: Tensor, num_draws: int) -> Tensor:
        """The features under the first stored draws, ``num_draws x ... x n x num_features``, of a held copy."""
        rows = self._rows(x)
        with backbone_precision():
            outputs = self._on_stored_statistics(rows, range(num_draws))
        if isinstance(outputs, Tensor):
            features = self._checked(outputs.flatten(0, 1), num_draws * rows.size(0))
        else:
            features = torch.stack([self._checked(output, rows.size(0)) for output in outputs])
        return features.reshape(num_draws, *self.leading_shape(x), self.num_features)

    def _rows(self, x: Tensor) -> Tensor:
        may_be_indices = not (isinstance(x, Tensor) and x.is_floating_point()) and (
            self.input_shape is None or takes_indices(self.network)
        )
        x = checked_input(self, x, None if may_be_indices else dtype_of(self.network))
        leading = self.leading_shape(x)
        return x.reshape(math.prod(leading), *(self.input_shape or x.shape[len(leading) :]))

    def _checked(self, features: Any, num_rows: int) -> Tensor:
        if not isinstance(features, Tensor) or features.shape != (num_rows, self.num_features):
            got = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ValueError(
                f"The network must map {num_rows} inputs to a {num_rows} x {self.num_features} tensor "
                f"(num_features), but gave {got}. Correct num_features; for batches of inputs, pass input_shape."
            )
        return features.to(torch.promote_types(features.dtype, self.means.dtype))  # up from autocast's precision

    def _run(self, network: nn.Module, rows: Tensor, statistics: dict[str, Tensor]) -> Any:
        tensors = statistics if self.spectral is None else statistics | self.spectral(network)
        with with_tensors(network, tensors):
            output = network(rows)
        if tensors and isinstance(output, Tensor) and not is_traced(output):
            reenter_in_backward(output, lambda: with_tensors(network, tensors))
        return output

    def _on_batch_statistics(self, rows: Tensor, num_data: int) -> Any:
        if num_data < 2:
            raise ValueError(
                f"Batch norm needs at least two rows in a training batch, but got {num_data}. Pass drop_last=True to "
                "the DataLoader, or use gpytorch_baker.predict to predict."
            )
        layers = self.norm_layers()
        if num_data < len(rows) and any(isinstance(layer, nn.SyncBatchNorm) for layer in layers.values()):
            raise ValueError('SyncBatchNorm cannot leave inducing points out. Use inducing_space="feature".')
        if torch.is_grad_enabled() and not is_transformed():
            self._note_training_batch(rows[:num_data], layers)
        if num_data == len(rows):
            return self._run(self.network, rows, {})
        with LeadingRowStatistics(num_data, len(rows)):
            output = self._run(self.network, rows, {})
        if isinstance(output, Tensor):
            reenter_in_backward(output, lambda: leading_row_statistics(layers.values(), num_data, len(rows)))
        return output

    @uncompiled
    def _note_training_batch(self, rows: Tensor, layers: dict[str, BatchNorm]) -> None:
        self._set_frozen({name for name, layer in layers.items() if not layer.training})  # however they got there
        if self.spectral is not None:
            self.spectral.update(self.network)
        self.note_training()
        if rows.is_floating_point():
            self._trained_on = InputScale.of(rows).after(self._trained_on)

    def _on_current_draw(self, rows: Tensor) -> Any:
        if not self._held:
            self._check_statistics()
        self.warn_of_single_draw()
        return self._on_stored_statistics(rows, range(self._index, self._index + 1))[0]

    def _on_stored_statistics(self, rows: Tensor, draws: range) -> Sequence[Any]:
        if self.stacked is not None:
            return self.stacked(rows, draws)
        if any(layer.training for layer in self.norm_layers().values()):
            raise RuntimeError("The extractor is in eval mode, but a batch-norm layer in it is not. Call model.eval().")
        buffers = {
            f"{name}.{field}".lstrip("."): values
            for name, pair in self._statistics().items()
            for field, values in zip(("running_mean", "running_var"), pair, strict=True)
        }
        # Threads may share a held extractor, so the statistics are swapped in on a copy.
        network = replicate(self.network, share_tensors=True) if self._held and not is_traced(rows) else self.network
        if len(draws) > 1 and (count := self._num_frozen_stages()):
            rows, network = network[:count](rows), network[count:]  # type: ignore[index]
            buffers = {name: buffers[name] for name, _ in network.named_buffers() if name in buffers}
            # Its first layer may work in place.
            network.register_forward_pre_hook(lambda _, args: args[0].clone() if isinstance(args[0], Tensor) else None)
        if is_traced(rows) and self.spectral is None and isinstance(rows, Tensor):  # one batch makes a small graph
            own = {self.network.get_submodule(name): pair for name, pair in self._statistics().items()}
            if (outputs := run_tiled(network, rows, own, draws)) is not None:
                return outputs  # type: ignore[return-value]
        return [self._run(network, rows, {name: values[k] for name, values in buffers.items()}) for k in draws]

    def _num_frozen_stages(self) -> int:
        """How many children of a ``Sequential`` network no draw changes, up to the last that has a frozen layer."""
        if type(self.network) is not nn.Sequential or has_forward_hooks(self.network) or self.spectral is not None:
            return 0
        layers = self.norm_layers()
        frozen = {layers[name] for name in self._frozen if layers[name].running_mean is not None}
        norms = [{layer for layer in stage.modules() if isinstance(layer, BatchNorm)} for stage in self.network]
        leading = itertools.takewhile(frozen.issuperset, norms)
        return max((count for count, own in enumerate(leading, 1) if own), default=0)

    def _statistics(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each layer's stored means and variances, ``num_draws x channels``."""
        layers = self.norm_layers()
        sizes = [layer.num_features for layer in layers.values()]
        pairs = zip(self.means.split(sizes, -1), self.variances.split(sizes, -1), strict=True)
        return dict(zip(layers, pairs, strict=True))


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
        return about_unit_length(self._checked_width(embeddings) - self.center, self.scale)

    def _rows(self, x: Any) -> Tensor:
        return self.normalized(x)

    def leading_shape(self, x: Any) -> torch.Size:
        return x.shape[:-1] if isinstance(x, Embeddings) else torch.Size([count_rows(x)])

    @torch.no_grad()
    def initialize_from_inputs(self, x: Any, y: Tensor | None) -> None:
        embeddings, (linear, norm) = self.embed(x), self.network
        self.center, self.scale = center_and_scale(embeddings.as_subclass(Tensor))
        z = self.normalized(embeddings)
        components = torch.svd_lowrank(z, min(self.num_features, *z.shape), niter=4)[2].mT
        linear.weight.zero_()[: len(components)] = components
        variance, mean = torch.var_mean(linear(z), 0, correction=0)
        norm.weight.copy_((variance + norm.eps).sqrt())  # so that the draws scatter around the components themselves
        norm.bias.copy_(mean)


def _fingerprint(modules: Sequence[nn.Module]) -> int:
    """A checksum of all in ``modules`` that statistics depend on, the running statistics of frozen layers included."""
    extractors = [part for module in modules for part in module.modules() if isinstance(part, BatchNormExtractor)]
    drawn = (layer for each in extractors for name, layer in each.norm_layers().items() if name not in each._frozen)
    return fingerprint(sources(modules, drawn))
