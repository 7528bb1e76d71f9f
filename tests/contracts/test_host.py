"""Only ``host.py`` uses private names of torch, GPyTorch and linear_operator, and the hooks it lists still exist."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import gpytorch
import linear_operator
import pytest
import torch
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy

import gpytorch_baker
from gpytorch_baker._utils.host import HOOKS, for_any_gpytorch
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.nn import BaKerLinear, BatchNormExtractor

HOSTS = ("torch", "gpytorch", "linear_operator")
PACKAGE = Path(gpytorch_baker.__file__).parent
FILES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "_utils/host.py"})
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def names_in(source):
    return set(re.findall(r"(?:def |\.)(_[a-zA-Z]\w*)", source))


@functools.cache
def host_names():
    """The private attributes of the kinds of object that the package handles."""
    folders = [Path(m.__file__).parent for m in (gpytorch, linear_operator, torch.nn.modules, torch.distributions)]
    sources = (path.read_text("utf-8") for folder in folders for path in folder.rglob("*.py"))
    return names_in("".join(sources)) | set(dir(torch.Tensor)) | set(dir(torch))


@functools.cache
def members(cls):
    """What a class and its methods define or read on ``self``, without its bases."""
    methods = [inspect.unwrap(value) for value in vars(cls).values() if inspect.isfunction(value)]
    source = "".join(
        inspect.getsource(method)
        for method in methods
        if hasattr(method, "__code__") and Path(method.__code__.co_filename).exists()
    )
    return set(vars(cls)) | set(re.findall(r"\b(?:self|cls)\.(_\w+)", source))


def definitions(tree):
    """The names that are defined in a piece of code, attributes of ``self`` included."""
    names = {node.name for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(ast.unparse(node).removeprefix("self."))
    return names


@functools.cache
def own_names():
    return NAMED_TUPLE.union(*(definitions(ast.parse(path.read_text(encoding="utf-8"))) for path in FILES))


def private_imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if parts[0] in HOSTS and any(map(is_private, parts)):
                    yield node.lineno, ".".join(parts)


def accesses(tree):
    """The line, the receiver and the name of each use of a private attribute, through ``getattr`` and its kin too."""
    for node in ast.walk(tree):
        receiver = name = None
        if isinstance(node, ast.Attribute):
            receiver, name = node.value, node.attr
        elif isinstance(node, ast.Call) and re.fullmatch("(get|set|has|del)attr", ast.unparse(node.func)):
            receiver, name = node.args[0], getattr(node.args[1], "value", None)
        elif isinstance(node, ast.Subscript) and re.fullmatch(r"vars\(.*\)|.*\.__dict__", ast.unparse(node.value)):
            receiver, name = node.value, getattr(node.slice, "value", None)
        if isinstance(name, str) and is_private(name):
            yield node.lineno, ast.unparse(receiver), name


def private_uses(source, namespace):
    """The private names of the hosts that a module uses, but for the listed hooks that its classes override."""
    tree = ast.parse(source)
    found, own = set(private_imports(tree)), own_names() | definitions(tree)
    for statement in tree.body:
        inherited, others, overridden = set(), set(), set()
        if isinstance(statement, ast.ClassDef):
            cls = namespace[statement.name]
            for base in cls.__mro__[1:]:
                package = base.__module__.partition(".")[0]
                if package != PACKAGE.name:
                    (inherited if package in HOSTS else others).update(members(base))
            overridden = set(filter(is_private, vars(cls))) & inherited & definitions(statement)
            listed = {name for path in HOOKS if issubclass(cls, pkgutil.resolve_name(path)) for name in HOOKS[path]}
            found |= {(statement.lineno, name) for name in overridden - listed}
        for line, receiver, name in accesses(statement):
            if receiver in ("self", "cls", "super()"):
                is_foreign = name in inherited - overridden or name not in own | others
            else:
                is_foreign = name not in own or name in host_names() - NAMED_TUPLE
            if is_foreign:
                found.add((line, name))
    return sorted(found)


def load(path):
    return importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_no_other_module_uses_a_private_name(path):
    source = path.read_text(encoding="utf-8")
    assert private_uses(source, vars(load(path)) if re.search("^class ", source, re.MULTILINE) else {}) == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from gpytorch.variational import _VariationalStrategy", "gpytorch.variational._VariationalStrategy"),
        ("from torch._C import Generator", "torch._C.Generator"),
        ("import linear_operator.operators._linear_operator", "linear_operator.operators._linear_operator"),
        ("def f(x): return x._version", "_version"),
        ("def f(model): model._clear_cache()", "_clear_cache"),
        ("def f(model): return getattr(model, '_modules')", "_modules"),
        ("def f(model): return vars(model)['_buffers']", "_buffers"),
        ("class A(gpytorch.kernels.Kernel):\n def f(self): self._batch_shape = ()", "_batch_shape"),
        ("class A(gpytorch.kernels.Kernel):\n def f(self): self._clear_cache()", "_clear_cache"),
        ("class A(gpytorch.kernels.Kernel):\n def _set_lengthscale(self): pass", "_set_lengthscale"),
    ],
)
def test_each_kind_of_use_is_found(source, name):
    namespace = {"gpytorch": gpytorch, "__name__": "example"}
    exec(source, namespace)
    assert [found for _, found in private_uses(source, namespace)] == [name]


@pytest.mark.parametrize(("path", "name"), [(path, name) for path, names in HOOKS.items() for name in names])
def test_each_hook_exists_in_its_host(path, name):
    cls = pkgutil.resolve_name(path)
    if name == "_memoize_cache":  # an attribute that GPyTorch's decorator gives to an instance
        holder = object.__new__(cls)
        gpytorch.utils.memoize.add_to_cache(holder, "key", 0)
        assert name in vars(holder)
    else:
        assert hasattr(cls, name)
    assert name in own_names(), "Nothing overrides it any more."


@pytest.mark.parametrize(
    "make",
    [
        lambda: BaKerKernel(2).features,
        lambda: BaKerLinear(2, 3),
        lambda: BatchNormExtractor(torch.nn.BatchNorm1d(2), num_features=2),
    ],
    ids=["kernel", "layer", "extractor"],
)
def test_one_rule_for_input_under_autocast(make):
    function, x = make(), torch.randn(6, 2).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(function(x), function(x.float()))
        with pytest.raises(TypeError, match="has dtype torch.float64"):
            function(x.double())
    with pytest.raises(TypeError, match="has dtype torch.bfloat16"):
        function(x)


@pytest.mark.parametrize("gives_joint_prior", [False, True])
def test_a_prediction_strategy_gets_the_blocks_of_the_test_points(gives_joint_prior, monkeypatch):
    class Strategy:
        num_train = 3

    def blocks(self, test_mean, test_test_covar, test_train_covar):
        return test_mean, test_test_covar, test_train_covar

    mean, covariance = torch.randn(2, 5), torch.randn(2, 5, 5)
    expected = mean[:, 3:], covariance[:, 3:, 3:], covariance[:, 3:, :3]
    stock = (lambda self, joint_mean, joint_covar: None) if gives_joint_prior else blocks
    monkeypatch.setattr(DefaultPredictionStrategy, "exact_prediction", stock)
    arguments = (mean, covariance) if gives_joint_prior else expected
    torch.testing.assert_close(for_any_gpytorch(blocks)(Strategy(), *arguments), expected)
