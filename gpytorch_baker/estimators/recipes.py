"""From a recipe to a model with its likelihood. A fit and a load both build theirs here.

A recipe is a dictionary of plain data, and of the modules that the user passed. Every one has these keys:

:kind: The key in ``BUILDERS``.
:likelihood: ``"classes"``, ``"labels"`` for several to a row, one of a regressor's ``NAMES``, or the user's own.
:num_outputs: The number of latent functions.

Recipes are stored, so a builder must go on making the same modules of them.
"""

from collections.abc import Callable
from typing import Any

import gpytorch
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, Likelihood, MultitaskGaussianLikelihood
from gpytorch.means import ConstantMean
from torch import Tensor, nn

from .._utils.host import replicate
from .._utils.seeds import PassingGenerator
from ..bridge import bridges
from ..kernels import BaKerKernel, ClassifierKernel
from ..kernels.priors import column_units, matern, scaled, warped
from ..likelihoods import HeteroskedasticLikelihood, MultinomialProbitLikelihood, SoftmaxLikelihood
from ..likelihoods.classes import MultiLabelLikelihood
from ..likelihoods.gaussian import fixed_noise
from ..likelihoods.named import NegativeBinomial, Poisson, StudentT
from ..models import DKLBN, EmbeddingGP, FieldGP, LowRankGP, NearestNeighborGP, SparseGP, StructuralGP
from ..models.field_gp import MIN_NOISE, SMOOTHNESS, default_field
from ..models.series import TimeKernel
from ..nn import BaKerNet, BatchNormExtractor
from ..nn.default_extractor import default_extractor

Recipe = dict[str, Any]
Built = tuple[nn.Module, Likelihood]

GAUSSIAN = ("gaussian", "lognormal")
NAMED: dict[str, Callable[[], Likelihood]] = {
    "student_t": lambda: StudentT(MIN_NOISE),
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
}
NAMES = (*GAUSSIAN, *NAMED)
NO_EXPOSURE = 'exposure= is for likelihood="poisson" or "negative_binomial". Leave it out, or choose one of those.'
GP_NOISE, NETWORK_NOISE = 0.1, 0.5  # where the noise variance starts
JITTER = 1e-4  # GPyTorch's for float32. It is fixed, since tables are trained in float32 and predicted in float64


class Parts(gpytorch.Module):
    """A model and its likelihood, built from a recipe.

    :param rows: An exact GP's ``x``, ``y``, known ``noise`` and ``weights``; a variational one's ``x``.
    """

    model: Any
    likelihood: Any

    def __init__(self, recipe: Recipe, **rows: Tensor | None) -> None:
        super().__init__()
        with PassingGenerator():
            self.model, self.likelihood = BUILDERS[recipe["kind"]](recipe, **rows)
        self.recipe = recipe
        if "kl_weight" in recipe:
            self.set_kl_weight(recipe["kl_weight"])

    @property
    def like(self) -> Tensor:
        """A tensor of the model's dtype, on its device."""
        return next(self.model.parameters())

    @property
    def is_gaussian(self) -> bool:
        return self.recipe["likelihood"] in GAUSSIAN

    @property
    def noise_field(self) -> HeteroskedasticLikelihood | None:
        """The likelihood, if its noise differs from place to place."""
        return self.likelihood if isinstance(self.likelihood, HeteroskedasticLikelihood) else None

    @property
    def noise(self) -> Tensor:
        """The learned noise variance of each target."""
        is_multitask = isinstance(self.likelihood, MultitaskGaussianLikelihood)
        return self.likelihood.task_noises if is_multitask else self.likelihood.noise.flatten()

    def set_kl_weight(self, weight: float) -> None:
        self.recipe["kl_weight"] = weight
        for bridge in bridges(self):
            bridge.kl_weight = weight


def own_copy(name: str, module: Any, kind: type[nn.Module]) -> Any:
    """A copy to train of what the user passed as ``name``, or None."""
    if module is not None and not isinstance(module, kind):
        raise TypeError(f"{name} must be None or a {kind.__name__}, but got {type(module).__name__}.")
    return None if module is None else replicate(module).cpu().train()


def batch_of(count: int) -> torch.Size:
    return torch.Size([count] if count > 1 else [])


def gaussian_likelihood(count: int, noise: float, are_tasks: bool = False) -> Likelihood:
    """For ``count`` targets, which are a batch or tasks. The noise is learned as a logarithm."""
    constraint = GreaterThan(MIN_NOISE, torch.exp, torch.log, initial_value=noise)
    if are_tasks and count > 1:
        return MultitaskGaussianLikelihood(count, noise_constraint=constraint, has_global_noise=False)
    return GaussianLikelihood(noise_constraint=constraint, batch_shape=batch_of(count))


def has_counts(option: Any) -> bool:
    """Whether the latent function is the logarithm of a mean that grows in proportion to an exposure."""
    return option in ("poisson", "negative_binomial") or isinstance(option, Poisson)


def is_structural(recipe: Recipe) -> bool:
    return "num_structural_draws" in recipe


def other_likelihood(option: Any) -> Likelihood:
    """That of a regression whose noise is not Gaussian."""
    return NAMED[option]().double() if isinstance(option, str) else option


def _gp_likelihood(recipe: Recipe, is_variational: bool = False) -> Likelihood:
    """A variational GP sets each of several classes against the rest."""
    option, count = recipe["likelihood"], recipe["num_outputs"]
    if recipe.get("fitted_likelihood") is not None:  # a fit has gone on in a model of another kind
        return recipe["fitted_likelihood"]
    if option == "classes":
        return BernoulliLikelihood() if count == 1 or is_variational else MultinomialProbitLikelihood()
    return gaussian_likelihood(count, GP_NOISE, is_variational) if option in GAUSSIAN else other_likelihood(option)


def _network_likelihood(recipe: Recipe) -> Likelihood:
    if recipe["likelihood"] == "labels":
        return MultiLabelLikelihood()
    if recipe["likelihood"] == "classes":
        return SoftmaxLikelihood(num_classes=recipe["num_outputs"], mixing_weights=False)
    return gaussian_likelihood(recipe["num_outputs"], NETWORK_NOISE, are_tasks=True)


def _own_kernel(recipe: Recipe, is_shared: bool = False) -> Kernel | None:
    """The user's, with a variance to learn if it has none: one for each output, unless they share the kernel."""
    kernel, batch_shape = recipe["kernel"], batch_of(recipe["num_outputs"])
    if kernel is not None and kernel.batch_shape not in ((), batch_shape):
        raise ValueError(f"kernel must be unbatched, or have a member for each output, {list(batch_shape)}.")
    if kernel is None or any(isinstance(part, ScaleKernel) for part in kernel.modules()):
        return kernel
    return scaled(kernel, kernel.batch_shape if is_shared else batch_shape).to(kernel.device, kernel.dtype)


def _gp_kernel(recipe: Recipe, x: Tensor) -> Kernel | None:
    has_classes = recipe["likelihood"] == "classes"
    return _own_kernel(recipe, has_classes) or (ClassifierKernel(x) if has_classes else None)


def _neighbor_gp(recipe: Recipe, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor | None) -> Built:
    """With a ``noise`` the model is a regression on known variances, or on sites, and the likelihood is apart."""
    kernel, likelihood = _gp_kernel(recipe, x), _gp_likelihood(recipe)
    on_rows = likelihood if noise is None else fixed_noise(noise)
    options = recipe["sizes"] | {"mean": recipe["mean"], "weights": weights}
    if kernel is not None:
        return NearestNeighborGP(x, y, on_rows, kernel, **options), likelihood
    if is_structural(recipe):
        del options["mean"]
        structural = StructuralGP(x, y, series=recipe["series"], num_draws=recipe["num_structural_draws"], **options)
        return structural, structural.likelihood
    num_further = len(recipe["groups"]) + (recipe["series"] is not None and x.size(-1) > 1)
    field = recipe.get("field") or default_field(recipe["num_rows"], x.size(-1), y.shape[:-1], num_further)
    options |= {"groups": dict(recipe["groups"]), "outputs": x.size(-1) - 1 if recipe["is_long"] else None}
    model = FieldGP(x, y, None if recipe["has_noise_field"] else on_rows, time=recipe["series"], field=field, **options)
    return model, model.likelihood if noise is None else likelihood


def _low_rank_gp(recipe: Recipe, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor | None) -> Built:
    """The model's fixed noise holds the likelihood's, and the weights."""
    kernel = _own_kernel(recipe) or scaled(BaKerKernel(x.size(-1)), torch.Size())
    on_rows = fixed_noise(torch.ones_like(y) if noise is None else noise)
    return LowRankGP(x, y, on_rows, kernel, mean=recipe["mean"]), _gp_likelihood(recipe)


def _sparse_gp(recipe: Recipe, x: Tensor, **_: Tensor | None) -> Built:
    """By default a smooth and a rough Matern kernel behind one warp, and the terms of time."""
    count, kernel = recipe["num_outputs"], _gp_kernel(recipe, x)
    if kernel is None:
        units, batch_shape = column_units(x), batch_of(count)
        smooth, rough = (scaled(matern(nu, units, batch_shape), batch_shape) for nu in SMOOTHNESS)
        kernel = warped(smooth + rough, units, is_regression=True)
        kernel = kernel if recipe["series"] is None else TimeKernel(kernel, recipe["series"])
    mean = recipe["mean"] or ConstantMean(batch_shape=batch_of(count))
    model, likelihood = SparseGP(x[: recipe["num_inducing"]].clone(), count, kernel, mean), _gp_likelihood(recipe, True)
    if count == 1 or recipe["likelihood"] != "classes":  # several classes have no likelihood in GPyTorch
        model.likelihood = likelihood
    return model, likelihood


def _net(recipe: Recipe) -> Built:
    net = BaKerNet(recipe["num_dims"], recipe["num_outputs"], **recipe["options"])
    net.standardize.initialized.fill_(True)  # the columns are standardized already
    return net, _network_likelihood(recipe)


def _dklbn(recipe: Recipe) -> Built:
    """Without the user's extractor: the default one for ``input_shape``, or with None a head on embeddings."""
    count, num_draws, extractor = recipe["num_outputs"], recipe["num_draws"], recipe["extractor"]
    if extractor is None and recipe["input_shape"] is None:
        extractor = BatchNormExtractor.on(nn.Identity(), num_draws=num_draws)
    elif extractor is None:
        extractor = default_extractor(torch.Size(recipe["input_shape"]), count, num_draws)
    model = DKLBN(extractor, recipe["num_inducing"], num_outputs=count, kernel=_own_kernel(recipe), mean=recipe["mean"])
    model.base_strategy.jitter_val, likelihood = JITTER, _network_likelihood(recipe)
    if isinstance(likelihood, SoftmaxLikelihood):
        likelihood.shares_samples = True
    return model, likelihood


def _embedding_gp(recipe: Recipe) -> Built:
    (num_points, num_dims), has_variance = recipe["shape"], recipe["likelihood"] in GAUSSIAN
    return EmbeddingGP(num_points, num_dims, recipe["num_outputs"], has_variance), _network_likelihood(recipe)


def _objects(recipe: Recipe) -> Built:
    """Finished modules."""
    model, likelihood = recipe["objects"]
    return model, likelihood or gaussian_likelihood(recipe["num_outputs"], GP_NOISE)


BUILDERS: dict[str, Callable[..., Built]] = {
    "neighbor_gp": _neighbor_gp,
    "low_rank_gp": _low_rank_gp,
    "sparse_gp": _sparse_gp,
    "net": _net,
    "dklbn": _dklbn,
    "embedding_gp": _embedding_gp,
    "objects": _objects,
}
