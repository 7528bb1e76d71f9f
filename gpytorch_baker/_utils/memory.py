"""Whether work fits in memory, asked before it starts."""

import torch

MATRIX_BYTES = 32  # for each entry of a kernel matrix: it is made in float64, and copied about three times on the way


def fits_in_memory(num_bytes: int, device: torch.device) -> bool:
    """Whether the allocator grants that much. Nothing is written to it, so asking is quick."""
    try:
        torch.empty(num_bytes, dtype=torch.uint8, device=device)
    except RuntimeError:
        return False
    return True


def require_memory(num_bytes: int, device: torch.device, work: str, fix: str) -> None:
    if not fits_in_memory(num_bytes, device):
        raise RuntimeError(f"{work} needs about {num_bytes / 1e9:,.1f} GB of memory, more than there is. {fix}")
