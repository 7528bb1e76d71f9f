"""The posteriors and the observation models on traced inputs, and what is refused."""

from contextlib import ExitStack
from typing import Any, NoReturn

import gpytorch
import torch
from gpytorch import kernels
from gpytorch.models import GP, ApproximateGP, ExactGP
from gpytorch.variational import LMCVariationalStrategy
from torch import Tensor, nn

from .._utils.host import replicate, traced_multitask_normals, untraced
from .._utils.protocols import HasExtractor, declares
from ..likelihoods import ObservationModel
from ..likelihoods.classes import Softmax
from ..linalg.moments import Moments
from ..posteriors import ModelPosterior, Posterior
from ..posteriors.choice import complete_strategies
from ..posteriors.exact import MAX_DENSE_SIZE
from ..posteriors.model import moments_of
from ..posteriors.variational import latent_strategy, variational_posterior

REFUSED_KERNELS = (kernels.GridKernel, kernels.InducingPointKernel, kernels.RFFKernel)


def _refuse(what: str, fix: str) -> NoReturn:
    raise TypeError(f"{what} cannot be exported. {fix}")


def exported_moments(posterior: Posterior, *inputs: Tensor) -> Moments:
    """``posterior(*inputs)`` for traced inputs, without the covariance between the outputs."""
    for module in posterior.model.modules():
        if isinstance(module, REFUSED_KERNELS):
            _refuse(f"A GP with a {type(module).__name__}", "Use a BaKerKernel, or a variational GP.")
    with (
        gpytorch.settings.lazily_evaluate_kernels(True),
        gpytorch.settings.debug(False),
        gpytorch.settings.trace_mode(True),
        traced_multitask_normals(),
    ):
        return _call_model(posterior.model, inputs) if isinstance(posterior, ModelPosterior) else posterior(*inputs)


def exported_observations(model: nn.Module, observations: ObservationModel) -> ObservationModel:
    """``observations``, made ready for its traced moments."""
    if observations.export_obstacle is not None:
        _refuse(
            observations.export_obstacle, "Export draw_means and draw_variances, and apply the likelihood to those."
        )
    if isinstance(observations, Softmax):
        are_correlated = any(isinstance(module, (ExactGP, LMCVariationalStrategy)) for module in model.modules())
        if observations.latent.mean.size(-1) > 1 and are_correlated:
            _refuse("A softmax of correlated outputs", "Use an IndependentMultitaskVariationalStrategy.")
        observations.is_network = not any(isinstance(module, GP) for module in model.modules())
    return observations


def _call_model(model: nn.Module, inputs: tuple[Tensor, ...]) -> Moments:
    """Call a module, with the posterior of each variational GP in it standing in for that GP's strategy."""
    if any(isinstance(module, ExactGP) for module in model.modules()):
        _refuse(
            f"An exact GP inside another module, with a __call__ of its own, or with no or over {MAX_DENSE_SIZE} "
            "targets",
            "Freeze the GP itself. For many rows use a feature kernel, or a variational GP.",
        )
    with untraced():
        strategies = {gp: _Strategy(gp) for gp in model.modules() if isinstance(gp, ApproximateGP)}
    with ExitStack() as stack:
        for gp, strategy in strategies.items():
            vars(gp)["variational_strategy"] = strategy  # this hides the submodule
            stack.callback(vars(gp).pop, "variational_strategy")
        output = model(*inputs)
    if isinstance(output, _Marginals):
        return output.moments
    if not isinstance(output, Tensor):
        _refuse(f"A network that returns a {type(output).__name__}", "Return a tensor, or the output of a GP.")
    return moments_of(output)


class _Marginals(torch.distributions.Distribution):
    """What a variational GP returns during an export. A module around the GP may pass it on, and nothing else."""

    def __init__(self, moments: Moments) -> None:
        super().__init__(validate_args=False)
        self.moments = moments

    def __getattribute__(self, name: str) -> Any:
        if name != "moments" and not name.startswith("_"):
            _refuse(f"A module that reads the {name} of its GP's output", "Return that output as it is.")
        return super().__getattribute__(name)


class _Strategy:
    def __init__(self, gp: ApproximateGP) -> None:
        self.strategy, head = gp.variational_strategy, replicate(gp, share_tensors=True)
        complete_strategies(head)
        if declares(head, HasExtractor):
            head.drop_extractor()
        self.posterior = variational_posterior(head)
        if isinstance(self.posterior, ModelPosterior):
            _refuse(f"A GP with a {type(latent_strategy(gp)).__name__}", "Use a CopulaVariationalStrategy.")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.strategy, name)

    def __call__(self, x: Tensor, prior: bool = False, inducing_features: Any = None, **options: Any) -> _Marginals:
        if prior or options:
            _refuse(f"A call of a variational GP with {', '.join(options) or 'prior'}", "Call it on the inputs alone.")
        return _Marginals(self.posterior(x))
