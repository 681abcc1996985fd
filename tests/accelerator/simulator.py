"""An accelerator that computes on the CPU, and refuses what a GPU refuses.

Its tensors hold real values and draw the CPU's random numbers, so a fit on it can be compared with
one on the CPU. `install` cannot be undone, so it is called only in a process of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor, library
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.accelerator.graphs import capturing_graphs, patch_cuda_graphs

DEVICE = "simulated"

aten = torch.ops.aten
_CPU = torch.device("cpu")
_COPIES = {aten.copy_.default, aten._to_copy.default}
# These take their indices from the host too, as they do on a GPU.
_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}
_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.mv.default}


@dataclass
class Traffic:
    """What the host has sent to the device or read from it."""

    sent_bytes: int = 0
    received_bytes: int = 0
    waits: int = 0  # operations whose result, or its shape, the host must wait for
    operations: int = 0  # launched one by one; views and the contents of a graph do not count


_total_traffic = Traffic()


@contextmanager
def count_traffic() -> Iterator[Traffic]:
    """Count the block's traffic. The yielded object is filled in when the block ends."""
    before, difference = replace(_total_traffic), Traffic()
    yield difference
    for name, value in vars(_total_traffic).items():
        setattr(difference, name, value - getattr(before, name))


class DeviceTensor(Tensor):
    """Reports the simulated device, and keeps its values in the CPU tensor `host_tensor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host_tensor):
        layout = {}  # a sparse tensor has no strides, and passes for a dense one
        if host_tensor.layout == torch.strided:
            layout = {
                "strides": host_tensor.stride(),
                "storage_offset": host_tensor.storage_offset(),
            }
        with torch.inference_mode(host_tensor.is_inference()):  # a view keeps the mode of its base
            tensor = Tensor._make_wrapper_subclass(
                cls, host_tensor.shape, dtype=host_tensor.dtype, device=f"{DEVICE}:0", **layout
            )
        tensor.host_tensor = host_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch_operation(operation, *args, **kwargs or {})

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def values(self):
        return DeviceTensor(self.host_tensor.values())

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def __repr__(self):
        return f"{DEVICE}({self.host_tensor})"


def _dispatch_operation(operation, *args, **kwargs):
    """Check where the arguments are, and compute with their values."""
    if operation in _INDEXING and isinstance(args[0], DeviceTensor):
        indices = [index if index is None else index.to(DEVICE) for index in args[1]]
        args = (args[0], indices, *args[2:])
    on_device, on_host = {}, []

    def unwrap_tensors(value):
        if isinstance(value, DeviceTensor):
            on_device[id(value.host_tensor)] = value
            return value.host_tensor
        if isinstance(value, Tensor):
            on_host.append(value)
        elif isinstance(value, torch.device):
            return _CPU
        elif isinstance(value, list | tuple):
            return [unwrap_tensors(element) for element in value]
        return value

    def wrap_tensors(value):
        if isinstance(value, list | tuple):
            return type(value)(map(wrap_tensors, value))
        if not isinstance(value, Tensor):
            return value
        if (original := on_device.get(id(value))) is None or not operation._schema.is_mutable:
            return DeviceTensor(value)
        if original.shape != value.shape:  # an `out` that has been resized
            original.data = DeviceTensor(value)
        return original

    values, options = (
        unwrap_tensors(args),
        {name: unwrap_tensors(option) for name, option in kwargs.items()},
    )
    if operation not in _COPIES:
        _check_devices(operation, args, on_host)
        result = operation(*values, **options)
        _record_call(operation, values, options, result, _is_blocking(operation, values, options))
        return wrap_tensors(result)
    result = operation(*values, **options)
    if operation is aten.copy_.default:
        target, source = args[:2]
    else:
        source = args[0]
        target = result if kwargs.get("device") == _CPU else DeviceTensor(result)
    if isinstance(target, DeviceTensor) and not isinstance(source, DeviceTensor):
        _total_traffic.sent_bytes += source.nbytes
    if isinstance(source, DeviceTensor) and not isinstance(target, DeviceTensor):
        _total_traffic.received_bytes += source.nbytes
    is_transfer = isinstance(source, DeviceTensor) != isinstance(target, DeviceTensor)
    _record_call(operation, values, options, result, is_transfer)
    return target


def _is_blocking(operation, values, options):
    if operation in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in values[1])
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return bool(tags.intersection(operation.tags)) and options.get("output_size") is None


def _record_call(operation, values, options, result, is_blocking):
    _total_traffic.operations += not operation.is_view
    _total_traffic.waits += is_blocking
    for graph in capturing_graphs:
        if is_blocking:
            raise RuntimeError(f"{operation} waits for the device during a capture")
        graph.record_call(operation, values, options, result)


def _check_devices(operation, args, on_host):
    """A GPU takes a single number from the host, but never writes to one."""
    is_written = operation._schema.is_mutable and any(tensor is args[0] for tensor in on_host)
    if is_written or any(tensor.ndim for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    if operation in _PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f"{operation} is not implemented for {args[0].dtype}")


def _copy_from(source, target, non_blocking=False):
    return _dispatch_operation(aten.copy_.default, target, source)


class _Backend:
    """What `torch.simulated` has, as `torch.cuda` does."""

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    manual_seed_all = staticmethod(lambda seed: None)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


@cache
def install():
    """Register the device with torch and Lightning, and make recframe select it as its GPU."""
    _setup_privateuseone_for_python_backend(DEVICE, _Backend())
    # Operations that make a tensor have none to dispatch on, and arrive by these.
    fallback_library, aten_library = library.Library("_", "IMPL"), library.Library("aten", "IMPL")
    fallback_library.fallback(_dispatch_operation, "PrivateUse1")
    aten_library.impl("_copy_from", _copy_from, "PrivateUse1")
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # `.data =` keeps the class
    _patch_lightning()
    _patch_recframe()
    patch_cuda_graphs()
    return fallback_library, aten_library  # a library's kernels go when it does


def _patch_lightning():
    from pytorch_lightning import Trainer
    from pytorch_lightning.accelerators import CPUAccelerator
    from pytorch_lightning.strategies import SingleDeviceStrategy

    class Accelerator(CPUAccelerator):
        def setup_device(self, device):
            pass

    construct = Trainer.__init__

    def construct_on_device(self, **arguments):
        if arguments["accelerator"] == DEVICE:
            strategy = SingleDeviceStrategy(f"{DEVICE}:0")
            arguments |= {"accelerator": Accelerator(), "strategy": strategy}
        construct(self, **arguments)

    Trainer.__init__ = construct_on_device


def _patch_recframe():
    from recframe.training import devices

    def select_device(config):
        return _CPU if config.accelerator == "cpu" else torch.device(DEVICE, 0)

    devices.select_device = select_device
