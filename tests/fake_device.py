"""A stand-in for an accelerator, on a CPU. It raises where tensors of two devices would meet."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)
FOLLOW_THE_FIRST = {"copy_", "expand_as", "view_as", "reshape_as", "__deepcopy__", "__set__", "__setstate__"}
UNCHECKED = {"backward", "broadcast_tensors", "is_same_size", "_has_compatible_shallow_copy_type", "_fused_adam_"}
UNCHECKED |= {"_fused_adamw_", "device"}


def memory_of(tensor):
    """What carries the mark. A sparse tensor has no storage of its own."""
    return tensor if tensor.is_sparse else tensor.untyped_storage()


def is_there(value):
    if isinstance(value, torch.Tensor):
        return hasattr(memory_of(value), "is_on_fake_device")
    return torch.device(value).type == DEVICE.type


def placed(result, there, sources=()):
    """Mark the tensors in ``result``. One that shares its memory with a tensor on the other side is copied first."""
    others = [memory_of(each) for each in sources if is_there(each) != there]
    if isinstance(result, torch.Tensor) and any(memory_of(result) is other for other in others):
        result = result.clone()
    for tensor in tree_leaves(result) if there else ():
        if isinstance(tensor, torch.Tensor):
            memory_of(tensor).is_on_fake_device = True
    return result


class FakeDevice(TorchFunctionMode):
    """Within a block, tensors that are sent to ``DEVICE`` stay in memory, but say that they are there."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if name == "__get__":
            return self._attribute(func, getattr(func.__self__, "__name__", ""), *args)
        if name == "_parse_to":
            parsed = func(*args, **kwargs)
            return (DEVICE, *parsed[1:]) if tensors and is_there(tensors[0]) else parsed
        if name in ("to", "cpu"):
            return self._moved(args[0], ["cpu"] if name == "cpu" else [*args[1:], kwargs.pop("device", None)], kwargs)
        if name == "grad":
            inputs = tree_leaves(args[1] if len(args) > 1 else kwargs["inputs"])
            return tuple(placed(g, is_there(x)) for g, x in zip(func(*args, **kwargs), inputs, strict=True))
        if name in UNCHECKED or name.startswith("_foreach"):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__") and is_there(args[0]):
            if not kwargs.get("force"):
                raise TypeError("A tensor on the device cannot become an array.")
            return args[0].detach().clone().numpy()
        if kwargs.get("device") is not None:
            there = is_there(kwargs["device"])
            kwargs["device"] = "cpu" if there else kwargs["device"]
        else:
            there = self._checked_side(name, args, tensors)
        if there and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} on the device got a generator of the CPU.")
        return placed(func(*args, **kwargs), there, tensors if "device" in kwargs else ())

    def _attribute(self, getter, name, tensor, *rest):
        answers = {"device": DEVICE, "is_cpu": False, "is_cuda": True}
        if not is_there(tensor):
            return getter(tensor, *rest)
        return answers[name] if name in answers else placed(getter(tensor, *rest), name == "grad")

    def _moved(self, tensor, targets, options):
        there = is_there(tensor)
        for target in targets:
            if isinstance(target, (torch.Tensor, torch.dtype)):
                options["dtype"] = getattr(target, "dtype", target)
            if isinstance(target, (torch.Tensor, torch.device, str)):
                there = is_there(target)
        return placed(tensor.to(**options), there, [tensor])

    def _checked_side(self, name, args, tensors):
        """Scalars may meet anything, and indices on the CPU may index the device. Sparse tensors are not checked."""
        tensors = [tensor for tensor in tensors if not tensor.is_sparse] or tensors
        if name.startswith("new_") or name in FOLLOW_THE_FIRST:
            return is_there(tensors[0])
        if name in ("__getitem__", "__setitem__") and is_there(args[0]):
            tensors = [part for part in (args[0], *args[2:]) if isinstance(part, torch.Tensor)]
        sides = {is_there(tensor) for tensor in tensors if tensor.dim() or name in ("cat", "stack")}
        there = any(map(is_there, tensors[: 1 if name == "__getitem__" and not sides - {False} else None]))
        if there and False in sides:
            raise RuntimeError(f"{name} got tensors on two devices.")
        return there
