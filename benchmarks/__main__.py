"""Run a benchmark. Finished cells are kept in benchmarks/results, so a run resumes, and processes can share it."""

import argparse
import runpy
import sys

BENCHMARKS = {
    "engine": "the default GP estimators beside CatBoost and RealMLP, with their times",
    "estimators": "the estimators on small tables, against tuned baselines",
    "targets": "skewed targets, the shape of the noise, and exposures",
    "grouped": "subjects, correlated outputs, panels and the globe, against GPBoost and ETS",
    "large": "the default regressor on large, uneven data",
    "competitions": "three forecasting competitions, against ETS and Theta",
    "forecasts": "forecasts, against SARIMA and ETS",
    "sequences": "DKL-BN on sequences, against a linear head and MiniRocket",
    "pretrained": "DKL-BN on frozen encoders",
    "series": "the kernels in an exact GP, against GPyTorch's",
    "copulas": "whether the copula and a correlated prior matter",
    "bayesopt": "Bayesian optimization",
    "speed": "each piece of work beside its baseline",
    "papers": "the experiments of both papers",
    "figure1": "how random frequencies leave local minima",
    "gradients": "the variance of the gradient estimators",
    "pages": "no benchmark: it writes the stored results into docs/results.md",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"  {name:12}{topic}" for name, topic in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", nargs="?", choices=BENCHMARKS, metavar="NAME", help="one of those below")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its own; see NAME --help")
    options = parser.parse_args()
    if options.name is None:
        parser.print_help()
    else:
        sys.argv[1:] = options.arguments
        runpy.run_module(f"benchmarks.{options.name}", run_name="__main__", alter_sys=True)
