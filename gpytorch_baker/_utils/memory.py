"""Whether work fits in memory, asked before it starts."""

import math
from pathlib import Path

import torch

MATRIX_BYTES = 32  # for each entry of a kernel matrix: it is made in float64, and copied about three times on the way
LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))  # v2 and v1


def container_limit() -> float:
    """In bytes. The allocator grants more than this, and the process is killed once it writes there."""
    texts = [path.read_text(encoding="ascii").strip() for path in LIMIT_FILES if path.exists()]
    return min((int(text) for text in texts if text != "max"), default=math.inf)


def fits_in_memory(num_bytes: int, device: torch.device) -> bool:
    """Whether a container and the allocator grant that much. Nothing is written to it, so asking is quick."""
    if device.type == "cpu" and num_bytes > container_limit():
        return False
    try:
        torch.empty(num_bytes, dtype=torch.uint8, device=device)
    except RuntimeError:
        return False
    return True


def require_memory(num_bytes: int, device: torch.device, work: str, fix: str) -> None:
    if not fits_in_memory(num_bytes, device):
        raise RuntimeError(f"{work} needs about {num_bytes / 1e9:,.1f} GB of memory, more than there is. {fix}")
