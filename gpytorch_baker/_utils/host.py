"""What this package needs to know of the private parts of torch, GPyTorch and linear_operator.

No other module reads or imports their private names, except to override one of the ``HOOKS``.
"""

import copy
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import _GaussianLikelihoodBase as GaussianLikelihoodBase
from gpytorch.likelihoods import _OneDimensionalLikelihood as OneDimensionalLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from gpytorch.settings import _feature_flag as FeatureFlag
from gpytorch.settings import _value_context as ValueSetting
from gpytorch.variational import _VariationalDistribution as VariationalDistribution
from gpytorch.variational import _VariationalStrategy as VariationalStrategyBase
from linear_operator import LinearOperator
from linear_operator.operators import AddedDiagLinearOperator
from linear_operator.utils import linear_cg
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import get_gradient_edge
from torch.distributions import Distribution
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.module import _EXTRA_STATE_KEY_SUFFIX as EXTRA_STATE

__all__ = [
    "EXTRA_STATE",
    "BatchNorm",
    "FeatureFlag",
    "GaussianLikelihoodBase",
    "OneDimensionalLikelihood",
    "ValueSetting",
    "VariationalDistribution",
    "VariationalStrategyBase",
]

# The private members that our subclasses override, by the class that reads them.
HOOKS = {
    "torch.nn.Module": ("_apply", "_load_from_state_dict", "_replicate_for_data_parallel", "_save_to_state_dict"),
    "gpytorch.Module": ("_clear_cache",),
    "gpytorch.likelihoods.GaussianLikelihood": ("_shaped_noise_covar",),
    "gpytorch.models.exact_prediction_strategies.DefaultPredictionStrategy": ("_memoize_cache",),
    "gpytorch.settings._feature_flag": ("_default",),
    "gpytorch.settings._value_context": ("_global_value",),
    "gpytorch.variational.UnwhitenedVariationalStrategy": ("_cholesky_factor",),
    "gpytorch.variational.VariationalStrategy": ("_cholesky_factor",),
    "linear_operator.LinearOperator": (
        "_cholesky",
        "_diagonal",
        "_expand_batch",
        "_get_indices",
        "_getitem",
        "_matmul",
        "_mul_matrix",
        "_permute_batch",
        "_size",
        "_solve",
        "_transpose_nonbatch",
        "_unsqueeze_batch",
    ),
}

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
ModuleT = TypeVar("ModuleT", bound=nn.Module)


# GPyTorch's lazy evaluation switches process-wide settings, and unsets a kernel's active_dims while it runs. Prediction
# avoids it where it can, and elsewhere holds this lock.
LAZY_EVALUATION = threading.RLock()


def clear_caches(model: nn.Module) -> None:
    """Drop every prediction cache in ``model``, leaving the modes alone."""
    for module in model.modules():
        if isinstance(module, gpytorch.Module):
            module._clear_cache()


def distinct_priors(model: nn.Module) -> list[tuple[nn.Module, Any, Callable[[Any], Tensor]]]:
    """Each prior with its module and its closure. ``named_priors`` lists one again for each path to its module."""
    hosts = (module for module in model.modules() if isinstance(module, gpytorch.Module))
    return [(module, prior, closure) for module in hosts for prior, closure, _ in module._priors.values()]


def is_plain_normal(prior: Any) -> bool:
    """Whether this is a ``NormalPrior`` without a transform."""
    return type(prior) is gpytorch.priors.NormalPrior and prior._transform is None


def is_differentiated(parameter: Tensor) -> bool:
    """From within a backward pass, whether it computes a gradient for ``parameter``."""
    try:
        return parameter.requires_grad and torch._C._will_engine_execute_node(get_gradient_edge(parameter).node)
    except RuntimeError:  # it refuses to say so of the inputs of torch.autograd.grad
        return True


def is_transformed() -> bool:
    """Whether this runs under a transform of ``torch.func``, such as ``vmap`` or ``jacrev``."""
    return torch._C._are_functorch_transforms_active()


def uncompiled(function: FunctionT) -> FunctionT:
    """``torch.compiler.disable``, but without importing the compiler before anything is compiled."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function)(*args, **kwargs)

    return call  # type: ignore[return-value]


def version_of(tensor: Tensor) -> int:
    """How often ``tensor`` was changed in place. Writing to its ``data`` is not seen."""
    return 0 if tensor.is_inference() else tensor._version


def is_under_pyro() -> bool:
    """Whether this runs within one of Pyro's effect handlers, as GPyTorch's ``pyro_model`` does in inference."""
    return "pyro" in sys.modules and sys.modules["pyro"].poutine.runtime.am_i_wrapped()


def without_graphs(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a GPyTorch module without its cache, which holds the graph of the last step."""
    return {name: value for name, value in state.items() if name != "_memoize_cache"}


def backward_pass_id() -> int:
    """A number for the backward pass that is running, or -1."""
    return torch._C._current_graph_task_id()


def after_backward(action: Callable[[], Any]) -> None:
    """From within a backward pass, have ``action`` called at its end. If the pass raises, it is only released."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """The dictionaries that hold a module's own attributes, buffers and parameters."""
    return [vars(module), module._buffers, module._parameters]


def set_children(module: nn.Module, children: dict[str, Any]) -> None:
    module._modules = children


def shallow_copy(module: nn.Module, kind: type | None = None) -> Any:
    """A module of type ``kind`` that shares everything with this one, but whose children can be replaced."""
    twin: Any = object.__new__(kind or type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules))
    return twin


@contextmanager
def with_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    """For a block, put ``tensors`` in the place of the parameters and buffers of those names."""
    with ExitStack() as stack:
        for path, tensor in tensors.items():
            owner_path, _, name = path.rpartition(".")
            owner = module.get_submodule(owner_path)
            table: Any = owner._parameters if name in owner._parameters else owner._buffers
            stack.callback(table.__setitem__, name, table[name])
            table[name] = tensor
        yield


def solve_to_tolerance(matrix: LinearOperator, rhs: Tensor, tolerance: float) -> Tensor:
    """``matrix.solve(rhs)``, where conjugate gradients stop at ``tolerance`` rather than at GPyTorch's setting."""
    if type(matrix) is not AddedDiagLinearOperator or gpytorch.settings.fast_computations.solves.off():
        return matrix.solve(rhs)
    batch_shape = torch.broadcast_shapes(matrix.batch_shape, rhs.shape[:-2])
    return _ConjugateGradients.apply(rhs.expand(*batch_shape, -1, -1), matrix, tolerance)


class _ConjugateGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rhs: Tensor, matrix: LinearOperator, tolerance: float) -> Tensor:
        ctx.problem = matrix, tolerance
        return linear_cg(matrix._matmul, rhs, tolerance=tolerance, preconditioner=matrix._solve_preconditioner())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _ConjugateGradients.apply(gradient, *ctx.problem), None, None


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether calling ``module`` does more than its class's ``forward``."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def reset_variational_distribution(strategy: VariationalStrategyBase, start: MultivariateNormal | None = None) -> None:
    """Set q(u) to ``start``, or to the prior, as the strategy would on its first call."""
    start = strategy.prior_distribution if start is None else start
    strategy._variational_distribution.initialize_variational_distribution(start)
    strategy.variational_params_initialized.fill_(1)


def uninitialized_strategies(model: nn.Module) -> list[VariationalStrategyBase]:
    """The strategies whose q(u) GPyTorch would set at their first call, at random. Inner ones come first."""
    strategies = [module for module in model.modules() if isinstance(module, VariationalStrategyBase)]
    return [each for each in reversed(strategies) if not each._buffers.get("variational_params_initialized", True)]


def variational_module(strategy: VariationalStrategyBase) -> VariationalDistribution:
    """The module that holds the parameters of q(u)."""
    return strategy._variational_distribution


def set_variational_module(strategy: VariationalStrategyBase, module: VariationalDistribution) -> None:
    strategy._variational_distribution = module


def add_other_terms(objective: ExactMarginalLogLikelihood, value: Tensor) -> Tensor:
    """``value`` plus the model's added loss terms and log priors."""
    return objective._add_other_terms(value, ())


def replace_other_terms(objective: ExactMarginalLogLikelihood, add: Callable[[Tensor, Any], Tensor]) -> None:
    """Make ``objective`` take its added loss terms and log priors from ``add(value, params)``."""
    objective._add_other_terms = add


def for_any_gpytorch(exact_prediction: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt a prediction strategy's method to GPyTorch before 1.15.2, which passes the joint prior, not its blocks."""
    if "joint_covar" not in inspect.signature(DefaultPredictionStrategy.exact_prediction).parameters:
        return exact_prediction

    def from_joint(strategy: DefaultPredictionStrategy, joint_mean: Tensor, joint_covar: LinearOperator) -> Any:
        n = strategy.num_train
        return exact_prediction(strategy, joint_mean[..., n:], joint_covar[..., n:, n:], joint_covar[..., n:, :n])

    return from_joint


def own_batch_shape(kernel: Kernel) -> torch.Size:
    """The batch shape of the kernel's own tensors. Its ``batch_shape`` includes those of its sub-kernels."""
    return kernel._batch_shape


def set_batch_shape(distribution: Distribution, batch_shape: torch.Size) -> None:
    distribution._batch_shape = batch_shape


def validate_sample(distribution: Distribution, value: Tensor) -> None:
    """Check the shape and the support of ``value``, unless ``validate_args`` is off."""
    if distribution._validate_args:
        distribution._validate_sample(value)


def skips_validation(distribution: Distribution) -> bool:
    """Whether it was built with ``validate_args=False``, rather than merely under that default."""
    return not vars(distribution).get("_validate_args", True)


def is_interleaved(output: MultitaskMultivariateNormal) -> bool:
    """Whether the covariance is ordered point by point, rather than task by task."""
    return output._interleaved


def summands(operator: AddedDiagLinearOperator) -> tuple[LinearOperator, LinearOperator]:
    """The two terms of the sum, the diagonal one last."""
    return operator._linear_op, operator._diag_tensor


def is_same_view(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are the same slice of one tensor, so that their gradients end in the same place."""
    if a.is_leaf or b.is_leaf or a._base is None or a._base is not b._base:
        return False
    return (a.shape, a.stride(), a.storage_offset()) == (b.shape, b.stride(), b.storage_offset())


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers for several devices or for compilation."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrapped(module.module)
    return unwrapped(module._modules["_orig_mod"]) if "_orig_mod" in module._modules else module  # type: ignore[arg-type]


def is_traced(value: Any) -> bool:
    """Whether ``value`` is one of the tensors without values on which ``torch.export`` runs a module."""
    return isinstance(value, FakeTensor)


@contextmanager
def untraced() -> Iterator[None]:
    """During ``torch.export``, run a block on real tensors, and record nothing."""
    from torch.utils._python_dispatch import _disable_current_modes  # here, so that only export depends on it

    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextmanager
def real_module(module: ModuleT) -> Iterator[tuple[ModuleT, dict[int, Tensor]]]:
    """During ``torch.export``, undo what it has done to ``module`` for a block.

    It has put traced tensors in the place of the parameters and buffers, and proxies of other types in the place of the
    submodules. This yields the module itself, and the traced tensors by the ``id`` of the real ones.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    module = module.get_base() if hasattr(type(module), "get_base") else module  # type: ignore[operator]
    tables: list[Any] = [table for part in module.modules() for table in (part._parameters, part._buffers)]
    slots = [(table, name, value) for table in tables for name, value in table.items() if is_traced(value)]
    originals = {
        id(converter.tensor_memo.get(key)): real
        for converter in {value.fake_mode.fake_tensor_converter for _, _, value in slots}
        for real, key in converter.meta_converter.describer.lookup_tensor.items()
    }
    with ExitStack() as stack:
        if (mode := get_proxy_mode()) is not None:  # the tracer of this export, which serves no other
            stack.enter_context(_replaced(mode.tracer, "call_module", lambda _, call, args, kw: call(*args, **kw)))
            stack.enter_context(_replaced(mode.tracer, "getattr", lambda _, value, __: value))
        for table, name, value in slots:
            stack.callback(table.__setitem__, name, value)
            table[name] = originals[id(value)]
        yield module, {id(originals[id(value)]): value for _, _, value in slots}


@contextmanager
def traced_multitask_normals() -> Iterator[None]:
    """For a block, spare traced multitask Normals their check of the shapes, which would fix the number of rows."""
    stock = MultitaskMultivariateNormal.__init__

    def initialize(self: Any, mean: Tensor, covariance_matrix: Any, *args: Any, **kwargs: Any) -> None:
        if not is_traced(mean) or args or kwargs:
            return stock(self, mean, covariance_matrix, *args, **kwargs)
        self._output_shape, self._interleaved = mean.shape, True
        MultivariateNormal.__init__(self, mean.flatten(-2), covariance_matrix)

    with _replaced(MultitaskMultivariateNormal, "__init__", initialize):
        yield


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def replicate(model: ModuleT, *, share_tensors: bool = False) -> ModuleT:
    """Copy ``model`` without its caches, at any point of a training step and without touching it.

    :func:`copy.deepcopy` fails on the graphs that GPyTorch caches, and leaves the copy of an ``InducingPointKernel``
    holding the original's likelihood.

    :param share_tensors: Let the copy use the original's parameters, buffers and training data.
    """
    memo: dict[int, Any] = {}
    hosts = [module for module in model.modules() if isinstance(module, gpytorch.Module)]
    for module in hosts:
        memo[id(module)] = object.__new__(type(module))
        if hasattr(module, "_memoize_cache"):
            memo[id(module._memoize_cache)] = {}
        for term in module._added_loss_terms.values():
            if term is not None and not getattr(term, "holds_no_graph", False):
                memo[id(term)] = None
    for module in model.modules():
        for value in (*vars(module).values(), *module._buffers.values(), *module._parameters.values()):
            for tensor in value if isinstance(value, (tuple, list)) else (value,):
                if isinstance(tensor, Tensor) and not tensor.is_leaf:
                    memo[id(tensor)] = tensor.detach().clone()
                elif isinstance(tensor, Tensor) and share_tensors:
                    memo[id(tensor)] = tensor
    for module in hosts:
        vars(memo[id(module)]).update(copy.deepcopy(vars(module), memo))
    replica = copy.deepcopy(model, memo)
    clear_caches(replica)
    return replica
