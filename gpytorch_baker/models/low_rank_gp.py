import functools
from collections.abc import Iterator
from typing import Any

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.means import ConstantMean, Mean
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._utils.checks import check_count, check_tensor
from .._utils.chunks import Chunk, ChunkedGP, Stream, array_chunks, check_shapes
from .._utils.host import replicate
from .._utils.parameters import state_fingerprint
from .._utils.ranks import add_across_ranks, check_process_group
from ..draws.sets import synchronize
from ..likelihoods.gaussian import Gaussian, noise_covariance
from ..linalg.kernel_matrices import features_of
from ..linalg.normal_equations import Solution, Sums, solve, sums_of
from ..linalg.operators import PosteriorOperator
from ..linalg.weight_space import Weights, condition
from ..posteriors import Posterior, WeightPosterior


class LowRankGP(ChunkedGP):
    r"""An exact GP with a feature kernel, which reads its rows in chunks: :math:`O(n F^2)` time, constant memory.

    Train it with :class:`~gpytorch_baker.mlls.StreamingMarginalLogLikelihood`. Predictions come from the posterior of
    the :math:`F` feature weights, so after one pass over the data per draw they do not depend on n.

    :param train_x: ``n x d``, as a tensor or a NumPy array, which may be memory-mapped; or a ``DataLoader`` that gives
        ``(x, y)``, and the same rows in each epoch.
    :param train_y: ``n``, or None with a ``DataLoader``.
    :param likelihood: Gaussian or fixed-noise. With a ``DataLoader``, fixed noise comes from batches ``(x, y, noise)``.
    :param kernel: Any scaled sum of ``BaKerKernel``, ``DeepBaKerKernel``, ``RFFKernel`` and ``LinearKernel``.
    :param mean: Default: a constant.
    :param chunk_size: The number of rows in memory at a time. Default: 2,048 on a CPU and 65,536 elsewhere.
    :param distributed: Each rank of the default process group holds its own rows. All ranks must then evaluate the
        objective, and predict, together.

    >>> from gpytorch_baker import predict
    >>> from gpytorch_baker.kernels import BaKerKernel
    >>> x = torch.randn(5000, 2)
    >>> model = LowRankGP(x, x[:, 0].sin(), GaussianLikelihood(), BaKerKernel(2, num_pairs=16))
    >>> predict(model, x[:3], num_draws=2).mean.shape
    torch.Size([3])
    """

    _fingerprint: int | None = None

    def __init__(
        self,
        train_x: Any,
        train_y: Any,
        likelihood: GaussianLikelihood | FixedNoiseGaussianLikelihood,
        kernel: Kernel,
        *,
        mean: Mean | None = None,
        chunk_size: int | None = None,
        distributed: bool = False,
    ) -> None:
        if not isinstance(likelihood, (GaussianLikelihood, FixedNoiseGaussianLikelihood)):
            raise TypeError(f"likelihood must be Gaussian or fixed-noise, but got {type(likelihood).__name__}.")
        if not isinstance(kernel, Kernel) or kernel.batch_shape or likelihood.noise.dim() > 1:
            raise ValueError("LowRankGP takes one GPyTorch kernel and one likelihood, neither of them batched.")
        if distributed:
            check_process_group()
        stream = Stream(train_x, train_y)
        in_memory = isinstance(train_x, Tensor) and isinstance(train_y, Tensor)
        super().__init__(*((train_x, train_y) if in_memory else (None, None)), likelihood)
        self.stream = None if in_memory else stream
        self.mean_module = ConstantMean().to(kernel.device, kernel.dtype) if mean is None else mean
        self.covar_module = kernel
        self.chunk_size = None if chunk_size is None else check_count("chunk_size", chunk_size)
        self.distributed = distributed
        self._weights: Weights | None = None

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def chunks(self) -> Iterator[Chunk]:
        """This rank's training rows, on the model's device."""
        device = next(self.parameters()).device
        size = self.chunk_size or (2048 if device.type == "cpu" else 65536)
        is_fixed = isinstance(self.likelihood, FixedNoiseGaussianLikelihood)
        known = self.likelihood.noise_covar.noise if is_fixed else None
        sources = [] if self.stream is None else [self.stream.chunks(size, known)]
        if self.train_inputs is not None:
            x, y = self.train_inputs[0], self.train_targets
            check_shapes(x, y)
            tail = known if known is None or self.stream is None else known[len(known) - len(y) :]
            sources.append(array_chunks(x, y, tail, size))
        for source in sources:
            for chunk in source:
                yield Chunk(*(part if part is None else part.to(device) for part in chunk))  # type: ignore[arg-type]

    def _features(self, x: Tensor) -> Tensor:
        features = features_of(self.covar_module(x))
        if features is None:
            raise TypeError(
                "LowRankGP needs a kernel with finitely many features: a scaled sum of BaKerKernel, DeepBaKerKernel, "
                "RFFKernel and LinearKernel. For other kernels use ExactGP."
            )
        return features

    def terms(self, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
        """The features, the residuals from the mean, and the noise variances of some rows."""
        features = self._features(chunk.x)
        residual = chunk.y.to(features.dtype) - self.mean_module(chunk.x).reshape(len(chunk.y))
        if chunk.noise is None and Gaussian.reads_inputs(self.likelihood):
            return features, residual, noise_covariance(self.likelihood, residual, [chunk.x]).diagonal()
        if chunk.noise is None:
            return features, residual, self.likelihood.noise.expand_as(residual)
        if not (check_tensor("The known noise", chunk.noise) > 0).all():
            raise ValueError("The known noise is a variance, and must be positive. Give exact values a small one.")
        return features, residual, chunk.noise.to(features.dtype) + self.likelihood.second_noise

    @torch.no_grad()
    def solve(self) -> Solution:
        """One pass over the rows of all ranks, under the current draw."""
        if self.distributed:
            synchronize(self)
        return solve(self._sum_rows, self.covar_module.dtype)

    def _sum_rows(self, dtype: torch.dtype) -> Sums:
        each = (sums_of(*self.terms(chunk), dtype) for chunk in self.chunks())
        first = next(each, None)
        if first is None:
            raise ValueError("LowRankGP has no training rows. Give it, and each rank, at least one.")
        sums = functools.reduce(Sums.plus, each, first)
        return Sums(*add_across_ranks(sums)) if self.distributed else sums

    def weights(self) -> Weights:
        """The posterior of the feature weights under the current draw. It is kept while the model is unchanged."""
        if self._weights is None or self.training or self._fingerprint != state_fingerprint(self):
            self._weights, self._fingerprint = Weights.of(self.solve()), state_fingerprint(self)
        return self._weights

    def build_posterior(self) -> Posterior:
        """The posterior of the weights under the current draw. This private copy then drops its rows."""
        posterior = WeightPosterior(self, self.weights())
        self.stream = self.train_inputs = self.train_targets = self._weights = None
        return posterior

    def _clear_cache(self) -> None:
        super()._clear_cache()
        self._weights = None

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._clear_cache()
        return super()._apply(*args, **kwargs)

    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        if self.stream is not None:
            raise RuntimeError("This model streams its rows. Build another, and load this one's state_dict into it.")
        super().set_train_data(inputs, targets, strict)
        self._clear_cache()

    def get_fantasy_model(self, inputs: Tensor, targets: Tensor, noise: Tensor | None = None) -> "LowRankGP":
        """A copy in eval mode that has seen these rows too. If this model has predicted, no old row is read again.

        :param noise: The known noise of the new rows, for a fixed-noise likelihood.
        """
        if self.distributed:
            raise RuntimeError("New rows would count once for each rank. Freeze the model, and use Frozen.update.")
        if isinstance(self.likelihood, FixedNoiseGaussianLikelihood) == (noise is None):
            raise ValueError("Pass noise= if and only if the likelihood has fixed noise.")
        check_shapes(check_tensor("inputs", inputs), check_tensor("targets", targets))
        (new,) = array_chunks(inputs, targets, noise, len(targets))
        model = replicate(self).eval()
        with torch.no_grad():
            prior = model.weights() if self._weights is None or self.training else self.weights()
            features, residual, variances = model.terms(new)
            model._weights = condition(features, residual, DiagLinearOperator(variances), prior)
        old: list[Any] = [] if self.train_inputs is None else [(self.train_inputs[0], self.train_targets)]
        x, model.train_targets = (torch.cat(parts) for parts in zip(*old, new[:2], strict=True))
        model.train_inputs = (x,)
        if noise is not None:
            model.likelihood = model.likelihood.get_fantasy_likelihood(noise=noise)
        model._fingerprint = state_fingerprint(model)
        return model

    def __call__(self, x: Tensor) -> MultivariateNormal:
        x = x.unsqueeze(-1) if x.dim() == 1 else x
        if self.training and self.stream is not None and settings.prior_mode.off():
            raise RuntimeError("This model streams its rows. Train it with StreamingMarginalLogLikelihood(...)().")
        if self.training:
            return super().__call__(x)
        if settings.prior_mode.on():
            return self.forward(x)
        weights = self.weights()
        mean, root = weights.project(self._features(x))
        return MultivariateNormal(self.mean_module(x) + mean, PosteriorOperator(root))
