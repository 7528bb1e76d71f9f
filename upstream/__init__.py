"""Writes the copulas, the bridge, the kernel and the strategy as a patch for GPyTorch. See docs/upstream.md."""
