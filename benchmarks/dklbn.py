"""DKL-BN on images: ``python -m benchmarks dklbn [mnist] [pixels] [linear] [resnet]``."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from gpytorch.mlls import VariationalELBO
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gpytorch_baker import initialize_from_data, predict
from gpytorch_baker.likelihoods import SoftmaxLikelihood
from gpytorch_baker.models import DKLBN
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics

from . import command, data
from .store import Cell, Result
from .training import batches, maximize, on_batches

LIKELIHOOD = SoftmaxLikelihood(num_classes=10, mixing_weights=False)


def fit(model: nn.Module, objective: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, epochs: int) -> None:
    """Plain Adam at 0.001 on batches of 64, in the same order for every model. The memory layout only saves time."""
    model.to(memory_format=torch.channels_last)
    initialize_from_data(model, x, y)
    maximize(on_batches(objective, x, y, batches(len(y), 64, seed=0)), model, epochs * (len(y) // 64), 1e-3)
    collect_statistics(model, x)


def fit_dklbn(model: DKLBN, x: Tensor, y: Tensor, epochs: int) -> DKLBN:
    elbo = VariationalELBO(LIKELIHOOD, model, num_data=len(y))
    fit(model, lambda x, y: elbo(model(x), y), x, y, epochs)
    return model


def scores(probs: Tensor, y: Tensor) -> dict[str, float]:
    return {"accuracy": (probs.argmax(-1) == y).float().mean().item(), "nll": cross_entropy(probs.log(), y).item()}


def digits(factor: float) -> data.Split:
    """5,000 random training images of MNIST and its whole test set, with the pixels times ``factor``."""
    mnist = data.mnist()
    rows = torch.randperm(len(mnist.train_y), generator=torch.Generator().manual_seed(0))[:5000]
    return data.Split(factor * mnist.train_x[rows], mnist.train_y[rows], factor * mnist.test_x, mnist.test_y)


def gp_head(split: data.Split) -> dict[str, dict[str, float]]:
    model = fit_dklbn(DKLBN(BatchNormExtractor.conv((1, 28, 28)), num_outputs=10), *split[:2], 10)
    return {"DKL-BN": scores(predict(model, split.test_x, LIKELIHOOD).probs, split.test_y)}


def linear_head(split: data.Split) -> dict[str, dict[str, float]]:
    """With its running statistics, and, since those lag behind the weights, with ones from the final weights."""
    model = nn.Sequential(BatchNormExtractor.conv((1, 28, 28)), nn.Linear(16, 10))
    fit(model, lambda x, y: -cross_entropy(model(x), y), *split[:2], 10)
    plain = nn.Sequential(model[0].network, model[1]).eval()

    def test() -> dict[str, float]:
        return scores(torch.cat([plain(part) for part in split.test_x.split(64)]).softmax(-1), split.test_y)

    with torch.no_grad():
        running = test()
        torch.optim.swa_utils.update_bn(split.train_x.split(64)[:-1], plain)
        return {"linear head": running, "linear head, fresh statistics": test()}


def ten_classes(head: str, factor: float) -> Result:
    """10 epochs. The seed gives both heads the same network to start from."""
    split = digits(factor)
    torch.manual_seed(0)
    return (gp_head if head == "GP" else linear_head)(split)


def cifar10(part: str, count: int) -> tuple[Tensor, Tensor]:
    arrays = np.load(data.locate(f"images/cifar10/{part}.npz"))
    return torch.from_numpy(arrays["x"][:count]).permute(0, 3, 1, 2) / 255, torch.from_numpy(arrays["y"][:count])


def resnet_model() -> DKLBN:
    from torchvision.models import resnet18

    return DKLBN(BatchNormExtractor(resnet18(num_classes=16), num_features=16, num_draws=8), num_outputs=10)


def resnet() -> Result:
    """3 epochs on CIFAR-10's first 2,000 training images, its first 500 test images, then the same in a new process."""
    torch.manual_seed(0)
    model = fit_dklbn(resnet_model(), *cifar10("train_1", 2000), 3).to(memory_format=torch.contiguous_format)
    test_x, test_y = cifar10("test", 500)
    probs = predict(model, test_x, LIKELIHOOD).probs
    with tempfile.TemporaryDirectory() as folder:
        torch.save((model.state_dict(), test_x), Path(folder) / "saved.pt")
        code = f"from benchmarks.dklbn import predict_from_file; predict_from_file({folder!r})"
        subprocess.run([sys.executable, "-c", code], check=True)
        difference = (torch.load(Path(folder) / "probs.pt", weights_only=True) - probs).abs().max().item()
    return scores(probs, test_y) | {"largest difference in a new process": difference}


def predict_from_file(folder: str) -> None:
    """Reads the saved state and the test images, and nothing else."""
    torch.set_num_threads(1)
    state, test_x = torch.load(Path(folder) / "saved.pt", weights_only=True)
    model = resnet_model()
    model.load_state_dict(state)
    torch.save(predict(model, test_x, LIKELIHOOD).probs, Path(folder) / "probs.pt")


def cells(head: str, *factors: float) -> list[Cell]:
    return [Cell("dklbn", f"{head}/pixels x {f:g}", ten_classes, {"head": head, "factor": f}) for f in factors]


if __name__ == "__main__":
    parts = {"mnist": cells("GP", 1), "pixels": cells("GP", 0.01, 100), "linear": cells("linear", 1, 0.01, 100)}
    command.main(__doc__, parts | {"resnet": [Cell("dklbn", "resnet", resnet, {})]})
