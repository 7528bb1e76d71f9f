"""How a frozen model runs under ``torch.export``, and so under ``torch.onnx.export``."""
