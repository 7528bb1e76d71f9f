"""A series of patches for GPyTorch. See README.md in this folder."""
