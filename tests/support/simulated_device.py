"""An accelerator with two devices, `sim:0` and `sim:1`, whose tensors wrap CPU tensors.

It refuses mixed devices as CUDA does, and counts operations and reads. torch cannot unregister a backend,
and would then choose it by default, so import this only in a process of its own.
"""

import functools
from collections import Counter

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
counts = Counter()
"""`operations` that a GPU would launch, and `reads` for which the host would wait."""

# These take their indices from the host too.
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
# The size of the result depends on the values, so the host waits.
SIZED_BY_VALUES = {aten.nonzero.default, aten.masked_select.default, aten._unique2.default}


class Backend(backend_registration._DummyBackendModule):
    def device_count(self):
        return 2


backend_registration._setup_privateuseone_for_python_backend("sim", Backend())
torch.accelerator.empty_cache = lambda: None  # a backend in Python has no allocator


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        device = torch.device("sim", torch.device(device).index or 0)
        # A view of an ordinary tensor must be ordinary too, even in inference mode.
        with torch.inference_mode(False):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=device
            )
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        return _run(operation, *arguments, **keywords or {})


def _run(operation, *arguments, **keywords):
    tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
    if operation.overloadpacket in (aten.to, aten.type_as, aten.item, aten.is_nonzero):
        return operation.decompose(*arguments, **keywords)
    if operation is aten._has_compatible_shallow_copy_type.default:
        return False
    if operation is aten.histc.default and not arguments[0].is_floating_point():  # a GPU counts integers too
        return operation(arguments[0].float(), *arguments[1:], **keywords).to(arguments[0].dtype)
    source = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    target = arguments[0].device if operation is aten.copy_.default else keywords.get("device") or source
    if operation is not aten.copy_.default:
        _check_devices(operation, arguments, tensors, source)
    by_mask = operation is aten.index.Tensor and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    reads = target.type == "cpu" or operation is aten._local_scalar_dense.default
    counts["reads"] += reads or by_mask or operation in SIZED_BY_VALUES
    counts["operations"] += not operation.is_view

    originals = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors}
    arguments, keywords = tree_map(lambda leaf: getattr(leaf, "held", leaf), (arguments, keywords))
    result = operation(*arguments, **keywords | ({"device": "cpu"} if "device" in keywords else {}))

    def placed(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in originals and operation._schema.is_mutable:
            return originals[id(value)]
        return value if target.type == "cpu" else SimulatedTensor(value, target)

    return tree_map(placed, result)


def _check_devices(operation, arguments, tensors, device):
    indices = set(map(id, arguments[1])) if operation in INDEXING else ()
    for tensor in tensors:
        from_host = tensor.is_cpu and (tensor.ndim == 0 or id(tensor) in indices)
        if device and tensor.device != device and not from_host:
            raise RuntimeError(f"{operation} got tensors on {device} and on {tensor.device}.")


_library = torch.library.Library("_", "IMPL")
_library.fallback(_run, "PrivateUse1")
# torch reaches these without the tensor subclass, as when it makes a tensor from a list.
_direct = torch.library.Library("aten", "IMPL")
for _operation in (
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default),
    *(aten.empty.memory_format, aten.empty_strided.default, aten.copy_.default),
):
    _direct.impl(_operation, functools.partial(_run, _operation), "PrivateUse1")
