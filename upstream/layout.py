"""What goes into the patch, and where. Names are dotted paths, and patterns are :mod:`fnmatch`'s."""

from fnmatch import fnmatchcase

OURS = "gpytorch_baker"

# Each of GPyTorch's packages, and what it gains. Whatever these need comes along.
PUBLIC = {
    "gpytorch": ["Frozen", "Prediction", "freeze", "initialize_from_data", "kl_divergence", "predict", "redraw"],
    "gpytorch.bridges": ["bridge.Bridge", "bridge.KLTerms", "draws.RandomModule"],
    "gpytorch.copulas": ["copulas.*"],
    "gpytorch.kernels": ["kernels.BaKerKernel"],
    "gpytorch.mlls": ["mlls.MonteCarloObjective"],
    "gpytorch.variational": ["variational.CopulaVariationalStrategy"],
}

# What no code names, since a decorator registers it. It comes along too, so its home must be one that gets imported.
REGISTERED = [
    "likelihoods.gaussian.Gaussian",
    "likelihoods.lists.GaussianList",
    *(f"likelihoods.classes.{name}" for name in ("Probit", "Softmax", "Dirichlet")),
    *(f"likelihoods.cdf._{name}" for name in ("student", "beta", "poisson", "negative_binomial")),
]

# The module that a definition moves to. The first match counts, and {} is the last part of its present module.
# Modules that share a home follow each other there in the order of their patterns.
HOMES = {
    f"{OURS}.settings.*Warning": "gpytorch.utils.warnings",
    f"{OURS}.settings.*": "gpytorch.settings",
    f"{OURS}.copulas.FAMILIES": "gpytorch.copulas.families",
    f"{OURS}.copulas.*": "gpytorch.copulas.{}",
    f"{OURS}.bridge.*": "gpytorch.bridges.{}",
    f"{OURS}.draws.clock.*": "gpytorch.bridges.clock",
    f"{OURS}.draws.*": "gpytorch.bridges.draws",
    f"{OURS}.spectra.*": "gpytorch.bridges.spectra",
    f"{OURS}.kernels.*": "gpytorch.kernels.{}",
    f"{OURS}.mlls.*": "gpytorch.mlls.{}",
    f"{OURS}.variational.mixin.*": "gpytorch.variational._copula_kl",
    f"{OURS}.variational.*": "gpytorch.variational.copula_variational_strategy",
    f"{OURS}.prediction.*": "gpytorch.prediction.{}",
    f"{OURS}.posteriors.*": "gpytorch.prediction._{}",
    f"{OURS}.likelihoods.observations.*": "gpytorch.prediction.observations",
    f"{OURS}.likelihoods.*": "gpytorch.prediction.observations",
    f"{OURS}.initialization.initialize.*": "gpytorch.initialization",
    f"{OURS}.initialization.*": "gpytorch.initialization",
    f"{OURS}._utils.*": "gpytorch.utils._{}",
    f"{OURS}.linalg.operators.*": "gpytorch.utils.feature_operators",
    f"{OURS}.*": "gpytorch.utils.{}",
    "conftest.*": "test.conftest",
    "tests.test_baker_kernel.*": "test.kernels.test_baker_kernel",
    "tests.test_low_rank.*": "test.kernels.test_feature_kernel",
    "tests.test_objectives.*": "test.variational.test_copula_variational_strategy",
    "tests.test_shipped_contracts.*Strategy*": "test.variational.test_copula_variational_strategy",
    "tests.test_shipped_contracts.*": "test.kernels.test_baker_kernel",
    "tests.test_copulas.*": "test.copulas.test_copulas",
    "tests.test_gradients.*": "test.mlls.test_monte_carlo",
    "tests.test_initialization.*": "test.test_initialization",
    "tests.test_prediction.*": "test.test_prediction",
    "tests.*": "test.bridges.{}",
}

# What stays here although the exported code names it. The branches that only it could take are removed.
LEFT_OUT = (
    f"{OURS}.models.*",
    f"{OURS}.nn.*",
    f"{OURS}.likelihoods.[Hh]eteroskedastic*",
    f"{OURS}.export.*",  # torch.export, which leans on torch's private parts
    f"{OURS}.variational.weight_space.*",
    f"{OURS}._utils.host.is_traced",
    f"{OURS}._utils.host.for_any_gpytorch",
    *(
        f"{OURS}._utils.protocols.{name}"
        for name in ("CanCollapse", "FlattensInputs", "HasExtractor", "HasRowDim", "HasStart")
    ),
)
LEFT_OUT_ATTRIBUTES = (
    "as_rows",
    "sample_paths",
    "latent_paths",
    "_path_values",
    "inducing_space",
    "row_dim",
    "returning",
    "_exported_members",
    "_exported_prediction",
)
LEFT_OUT_WORDS = ("DKL-BN", "as_rows", r"torch\.export")

# The packages that each of these imports inside its functions, since they may be half loaded when it is.
DEFERRED = {
    "gpytorch.mlls": ("bridges", "kernels", "models", "variational"),
    "gpytorch.utils": ("bridges", "kernels", "likelihoods", "mlls", "models", "variational"),
}

# A test of these modules goes along unless it needs a part that stays here, or is or needs one of NOT_IN_TESTS.
TESTS = (
    "baker_kernel",
    "bridge",
    "copulas",
    "draws",
    "gradients",
    "initialization",
    "low_rank",
    "objectives",
    "prediction",
    "shipped_contracts",
    "spectra",
)
NOT_IN_TESTS = (
    "benchmarks*",
    "tests.cases*",
    "hypothesis*",  # this and the next two are no dependencies of GPyTorch
    "pyvinecopulib*",
    "statsmodels*",
    "pathlib*",  # reads this repository's files
    "subprocess*",
    # The slow ones.
    "*.test_awkward_data",
    "*.test_both_gradients_have_the_same_mean",
    "*.test_broad_spectra_give_no_lines",
    "*.test_*_and_its_gradients_into_the_tails",
    "*.test_float32_at_low_noise",
    "*.test_gaussian_cdf_against_quadrature",
    "*.test_gradcheck",
    "*.test_many_gradients_on_one_draw_warn",
    "*.test_mutual_information_and_tau_with_their_gradients",
    "*.test_one_set_of_draws_per_step",
    "*.test_successive_draws_follow_the_posterior",
    "*.test_the_control_variate_*",
    "*.test_the_prior_against_the_classic_kernel",
    "*.test_the_units_of_the_inputs_do_not_matter",
)
SEED_FIXTURE = "conftest._seed"

NOTEBOOK = ("tutorials/01_nonstationary_kernel.ipynb", "examples/01_Exact_GPs/BaKer_GP_Regression.ipynb")

# Wording that suits only a separate package. A pattern that no longer matches does no harm.
WORDING = {
    r" *@pytest\.mark\.slow\n|,\s+marks=pytest\.mark\.slow\b": "",  # GPyTorch registers no such marker
    r"  # type: ignore\[.*?\]": "",
    r", unless the model has a ``row_dim``": "",
    r"  # .*exported graph.*": "",
    r"[Tt]his package's kernels and networks": "kernels with a bridge",
    rf":mod:`~{OURS}\.spectra`": ":mod:`.spectra`",
    r"( *>>> )(?=evaluate_kernel\()": r"\1from gpytorch.kernels import LinearKernel, ScaleKernel\n\1",  # see DEFERRED
    r"\s+No other module reads [^.]*``HOOKS``\.": "",
    r" Prediction, export and the estimators use only this\.": "",
    r"``ScaleKernel``s": "scale kernels",
    r"see fit_over_draws": "optimizer=fit_gpytorch_mll_torch",
    r'Use a NearestNeighborGP or (a variational GP); in an estimator, route="auto"': r"Use \1",
    r"Use a HeteroskedasticLikelihood, or give": "Give",
    r": ExpectedBaKerKernel\.": ".",
    r" or a ``HeteroskedasticLikelihood``": "",
    r"; BaKerGP's is the mixture over draws": "",
    r"this package's warnings": "the warnings about draws",
    r"GPyTorch's (``\w+Strategy``)": r"A \1",
    r"all stored sets of batch-norm statistics; else ": "",
    r"sets of batch-norm statistics\. ": "draws. ",
    r"Ask for fewer, or build the extractor with [^\"]*": "Ask for fewer.",
    r"\s+Batch-norm statistics are taken in their stored order\.": "",
    r";\s+batch-norm statistics move on to the next stored set": "",
    r", but for the parts of it that ask for :func:`backbone_precision`": "",
    r" +extractors = nn\.ModuleList\(\[\]\)\n(.*)set\((.*)\) - set\(extractors\.modules\(\)\)": r"\1\2",
}


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
