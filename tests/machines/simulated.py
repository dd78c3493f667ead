"""A stand-in for a CUDA card or Apple's GPU, on which whole commands run with real numbers.

Its tensors lie in the CPU's memory and say that they are on the device. It keeps the device's
rules: no mixing with the CPU's tensors, no numpy, random numbers of its own, and on MPS no float64.
It notes each operation, and each wait of the host. It tells nothing of the real kernels.

torch's fake tensors cannot do this: they hold no values, and a build without the device has no
backward pass for them.
"""

import contextlib
import time
import weakref
from unittest import mock

import torch
from lightning import fabric
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from torch.overrides import TorchFunctionMode
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Real, aten = torch._C.TensorBase, torch.ops.aten


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class _Event:
    def __init__(self, **options):
        self.record = lambda: setattr(self, "at", time.perf_counter())
        self.elapsed_time = lambda later: 1000 * (later.at - self.at)
        self.synchronize = lambda: None


class SimulatedDevice(contextlib.ExitStack):
    def __init__(self, kind, capability=(9, 0)):
        super().__init__()
        self.kind, self.capability, self.device = kind, capability, torch.device(kind, 0)
        self.operations, self.waits = set(), 0
        self.generator = torch.Generator()
        self._storages = weakref.WeakSet()

    def holds(self, tensor):
        return tensor.untyped_storage() in self._storages

    def _place(self, values):
        for tensor in _tensors(values):
            if self.kind == "mps" and tensor.dtype in (torch.float64, torch.complex128):
                raise TypeError("MPS has no float64.")
            self._storages.add(tensor.untyped_storage())
        return values

    def _names_it(self, device):
        return isinstance(device, str | torch.device) and torch.device(device).type == self.kind

    def _dispatch(self, operation, args, kwargs):
        tensors = _tensors((args, kwargs))
        if not any(map(self.holds, tensors)):
            return operation(*args, **kwargs)
        if operation is aten.copy_.default:
            self.waits += not self.holds(args[0])
            return operation(*args, **kwargs)
        # torch's attention adds a (time, time) mask that it makes out of our sight.
        is_masking = operation is aten.add.Tensor and [t.ndim for t in tensors] == [4, 2]
        if not is_masking and any(tensor.ndim and not self.holds(tensor) for tensor in tensors):
            raise RuntimeError(f"{operation} was given tensors on {self.device} and on the CPU.")
        self.operations.add(operation)
        self.waits += operation is aten._local_scalar_dense.default
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            return self._place(operation(*args, **kwargs))
        hosts = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        result = operation(*args, **kwargs)
        self.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)
        return self._place(result)

    def _to(self, tensor, *args, **options):
        if args and isinstance(args[0], torch.Tensor):
            args = args[0].device, args[0].dtype
        plain = {name: value for name, value in options.items() if name != "copy"}
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **plain)
        if device is None or device.type == "meta":
            return Real.to(tensor, *args, **options)
        moves = self._names_it(device) != self.holds(tensor)
        layout = options.get("memory_format", torch.preserve_format)
        copy = moves or options.get("copy", False)
        result = Real.to(tensor, dtype or tensor.dtype, copy=copy, memory_format=layout)
        self.waits += moves and not non_blocking
        if self._names_it(device):
            return self._place(result)
        self._storages.discard(result.untyped_storage())
        return result

    def _numpy(self, tensor, **options):
        if self.holds(tensor):
            raise TypeError(f"A tensor on {self.device} cannot become a numpy array.")
        return Real.numpy(tensor, **options)

    def _tolist(self, tensor):
        return Real.tolist(self._to(tensor, "cpu"))

    def _patch(self, target, **attributes):
        self.enter_context(mock.patch.multiple(target, create=True, **attributes))

    def __enter__(self):
        simulated = self

        class Operations(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                return simulated._dispatch(operation, args, kwargs or {})

        class Factories(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if simulated._names_it((kwargs := kwargs or {}).get("device")):
                    return simulated._place(function(*args, **kwargs | {"device": "cpu"}))
                return function(*args, **kwargs)

        self._patch_tensors()
        self._patch_autocast()
        self._patch(
            torch.accelerator,
            is_available=lambda: True,
            current_accelerator=lambda check_available=False: torch.device(self.kind),
            device_count=lambda: 1,
            synchronize=mock.Mock(),
        )
        is_cuda = self.kind == "cuda"
        self._patch(torch.cuda, is_available=lambda: is_cuda, device_count=lambda: int(is_cuda))
        self._patch(torch.backends.mps, is_available=lambda: not is_cuda)
        for accelerator in (MPSAccelerator, fabric.accelerators.MPSAccelerator):
            self._patch(accelerator, is_available=staticmethod(lambda: not is_cuda))
        self._patch(
            torch.get_device_module(self.kind),
            manual_seed=self.generator.manual_seed,
            get_rng_state=lambda *_: self.generator.get_state(),
            set_rng_state=lambda state, *_: self.generator.set_state(state),
        )
        if is_cuda:
            self._patch_cuda()
        else:
            self._patch(torch, __version__=TorchVersion("2.14.1"))
        self.enter_context(Operations())
        self.enter_context(Factories())
        return self

    def _patch_tensors(self):
        def device(tensor):
            return self.device if self.holds(tensor) else Real.device.__get__(tensor)

        def by_device(*args, stock=torch._C._group_tensors_by_device_and_dtype):
            groups = stock(*args).items()
            return {(device(group[0][0][0]), dtype): group for (_, dtype), group in groups}

        self._patch(torch._C, _group_tensors_by_device_and_dtype=by_device)
        self._patch(
            torch.Tensor,
            device=property(device),
            **{
                f"is_{kind}": property(lambda tensor, kind=kind: device(tensor).type == kind)
                for kind in ("cpu", "cuda", "mps")
            },
            to=lambda *args, **options: self._to(*args, **options),
            cpu=lambda tensor: self._to(tensor, "cpu"),
            numpy=lambda tensor, **options: self._numpy(tensor, **options),
            tolist=lambda tensor: self._tolist(tensor),
            pin_memory=lambda tensor, *_: tensor,
            record_stream=lambda tensor, stream: None,
        )

    def _patch_autocast(self):
        """The CPU's autocast does the device's work."""
        start, enabled, dtype = (
            torch.autocast.__init__,
            torch.is_autocast_enabled,
            torch.get_autocast_dtype,
        )
        self._patch(
            torch.autocast,
            __init__=lambda made, device_type, *args, **options: start(
                made, "cpu", *args, **options
            ),
        )
        self._patch(
            torch,
            is_autocast_enabled=lambda *_: enabled("cpu"),
            get_autocast_dtype=lambda *_: dtype("cpu"),
        )

    def _patch_cuda(self):
        card = mock.Mock(total_memory=80 * 2**30)
        self._patch(CUDAAccelerator, setup_device=mock.Mock(), teardown=mock.Mock())
        self._patch(torch.backends.cudnn, version=lambda: 92000)
        self._patch(torch.backends.cuda, is_flash_attention_available=lambda: True)
        stream = mock.Mock(is_capturing=lambda: False)
        self._patch(torch.accelerator, current_stream=lambda: stream)
        self._patch(
            torch.cuda,
            init=mock.Mock(),
            get_device_name=lambda *_: "NVIDIA H100 80GB HBM3",
            get_device_capability=lambda *_: self.capability,
            get_device_properties=lambda *_: card,
            get_arch_list=lambda: ["sm_75", "sm_80", "sm_90"],
            is_bf16_supported=lambda **_: self.capability >= (8, 0),
            is_current_stream_capturing=lambda: False,
            Event=_Event,
            Stream=mock.Mock(),
            current_stream=mock.Mock(),
            stream=contextlib.nullcontext,
        )
        self.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
