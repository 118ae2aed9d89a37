"""The device's memory. Its tensors are plain ones, whose storage claims the device and owns a storage on the host."""

import weakref

import torch

from support.simulated import KIND

METADATA_ONLY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset


class Usage:
    now = peak = 0


class _Block:
    """An allocation, which ends with the device's storage."""

    def __init__(self, host):
        self.host, self.size = host, 0

    def count(self, size):
        Usage.now += size - self.size
        Usage.peak, self.size = max(Usage.peak, Usage.now), size

    def __del__(self):
        self.count(0)


def is_on_device(tensor):
    return not (tensor.is_cpu or tensor.is_meta)


def host_view(tensor):
    """The same memory, as the CPU's kernels can use it."""
    block = getattr(tensor.untyped_storage(), "block", None)
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    view.set_(block.host if block else torch.UntypedStorage(), *layout(tensor))
    return view.conj() if tensor.is_conj() else view


def device_view(host, into=None):
    """The device's tensor over this memory, which no tensor on the host may go on using."""
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    _SET.redispatch(METADATA_ONLY, tensor, _device_storage(host.untyped_storage()), *layout(host))
    return tensor


def serve_storages():
    """Python can give a device no allocator, which `deepcopy`, `torch.load` and FSDP reach through these two calls."""
    new, resize = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_

    def made(kind, *args, **kwargs):
        if torch.device(kwargs.get("device") or "cpu").type != KIND:
            return new(kind, *args, **kwargs)
        return _device_storage(new(kind, *args))

    def resized(storage, size):
        if storage.device.type != KIND:
            return resize(storage, size)
        return _device_storage(resize(storage.block.host, size))

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(made), resized


def pin(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def is_pinned(tensor, device=None):
    return hasattr(tensor.untyped_storage(), "pinned")


def layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _over(address, size):
    return torch._C._construct_storage_from_data_pointer(address, torch.device(KIND, 0), size)


def _device_storage(host):
    storage = host.owner() if hasattr(host, "owner") else None
    if storage is None:
        storage = _over(host.data_ptr(), host.nbytes())
        storage.block, host.owner = _Block(host), weakref.ref(storage)
    elif storage.nbytes() != host.nbytes():
        storage._swap_data_ptr_(_over(0, 0))  # Only an empty storage swaps with one of another size.
        storage._swap_data_ptr_(_over(host.data_ptr(), host.nbytes()))
    storage.block.count(host.nbytes())
    return storage
