"""An emulated GPU, which computes on the CPU but enforces CUDA's rules on mixing devices."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")  # needs no driver. `DeviceTensor` gives its tensors values.
aten = torch.ops.aten


class DeviceTensor(torch.Tensor):
    """A tensor on `DEVICE`. Like a CUDA tensor, it cannot be converted to a NumPy array."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run_operator(operator, args, kwargs or {})


class EmulatedDevice(TorchDispatchMode):
    """Within this context, tensors can be created on `DEVICE`. It records their operators."""

    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DeviceTensor in types:
            self.operators.add(operator.overloadpacket)
        return run_operator(operator, args, kwargs or {})


def run_operator(operator, args, kwargs):
    """Like CUDA, accept CPU tensors only as scalars, as indices, and in copies."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    uses_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    target = kwargs.get("device")
    is_result_on_device = target.type == DEVICE.type if target else uses_device
    if not (uses_device or is_result_on_device):
        return operator(*args, **kwargs)
    checked = tensors
    if operator is aten.copy_.default:
        checked = []
    elif operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        checked = [args[0], *args[2:3]]
    if uses_device and any(tensor.is_cpu and tensor.ndim for tensor in checked):
        raise RuntimeError(f"{operator} received tensors on both the CPU and {DEVICE}.")
    originals = {id(getattr(tensor, "host", tensor)): tensor for tensor in tensors}
    args, kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.host, (args, kwargs))
    result = operator(*args, **kwargs | ({"device": torch.device("cpu")} if target else {}))

    def wrap_result(host):
        if id(host) in originals:  # the operator worked in place
            return originals[id(host)]
        return DeviceTensor(host) if is_result_on_device else host

    return tree_map_only(torch.Tensor, wrap_result, result)
