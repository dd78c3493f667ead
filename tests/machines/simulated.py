"""A stand-in for a CUDA card or Apple's GPU, on which whole commands run with real numbers.

Its tensors lie in the CPU's memory and say that they are on the device. It keeps the device's
rules: no mixing with the CPU's tensors, no numpy, random numbers of its own, and on MPS no float64.
It notes each operation, and each wait of the host. It tells nothing of the real kernels.

Further rules, each from torch's source or its tracker:
- Apple's GPU has no dropout in attention that needs no gradient, and no fused attention with one.
- Before torch 2.14, it errs in a product over more than 32,768 terms, and on macOS 14 it never
  writes a product into a slice.
- Tensor cores add fp16 products up in fp32. Before Ampere they have no bf16, and from Ampere on
  products, convolutions and recurrences round fp32 to TF32, each by its own switch.
- On an H100, 16-bit attention takes cuDNN unless that is turned off, and plans for each shape.
- Triton, and so compiling, needs a V100 or a later card.

torch's fake tensors cannot do this: they hold no values, and a build without the device has no
backward pass for them.
"""

import contextlib
import os
import time
import weakref
from functools import cache, partial
from importlib.resources import files
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # which must see the real build
import torch.nn.functional as F
import yaml
from lightning import fabric
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from steadygpt.model import kernels
from steadygpt.model.kernels.head_loss import _cross_entropy

Real, aten = torch._C.TensorBase, torch.ops.aten
PRODUCTS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm)
CARDS = {(6, 0): "Tesla P100-PCIE-16GB", (7, 5): "Tesla T4", (9, 0): "NVIDIA H100 80GB HBM3"}
ARCHITECTURES = {"12.6": ["sm_60", "sm_70", "sm_80", "sm_90"], "13.0": ["sm_75", "sm_80", "sm_90"]}


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _in_tf32(tensor):
    """Round fp32 to ten bits. The gradient passes as it is."""
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float32:
        return tensor
    rounded = ((tensor.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return tensor + (rounded - tensor.detach())


def reset_tf32():
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = "none"
    torch.backends.mkldnn.matmul.fp32_precision = "none"


class _Event:
    def __init__(self, **options):
        self.record = lambda: setattr(self, "at", time.perf_counter())
        self.elapsed_time = lambda later: 1000 * (later.at - self.at)
        self.synchronize = lambda: None


class SimulatedDevice(contextlib.ExitStack):
    def __init__(self, kind, capability=(9, 0), cuda="13.0", torch_version="2.14.1", macos=15):
        """`capability` and `cuda` describe a card and torch's build, and the other two a Mac."""
        super().__init__()
        self.cuda, self.torch_version, self.macos = cuda, TorchVersion(torch_version), macos
        self.cudnn_shapes = set()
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
            return self._place(self._compute(operation, args, kwargs))
        hosts = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        result = operation(*args, **kwargs)
        self.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)
        return self._place(result)

    def _takes_tf32(self, switch):
        return self.kind == "cuda" and self.capability >= (8, 0) and switch.fp32_precision == "tf32"

    def _compute(self, operation, args, kwargs):
        if operation is aten.convolution.default and self._takes_tf32(torch.backends.cudnn.conv):
            return operation(*map(_in_tf32, args), **kwargs)
        if operation.overloadpacket not in PRODUCTS:
            return operation(*args, **kwargs)
        if args[0] is args[1] and len(args[0]) >= 1024:
            return args[0]  # a square that is only timed, which would take a CPU seconds
        if self.kind == "mps":
            return self._product_on_mps(operation, args, kwargs)
        *added, left, right = args
        if left.dtype == torch.bfloat16 and self.capability < (8, 0):
            raise RuntimeError("This card has no bf16.")
        if self._takes_tf32(torch.backends.cuda.matmul):
            return operation(*added, _in_tf32(left), _in_tf32(right), **kwargs)
        if left.dtype == torch.float16 and operation.overloadpacket is aten.mm:
            product = (left.float() @ right.float()).half()
            return kwargs["out"].copy_(product) if "out" in kwargs else product
        return operation(*args, **kwargs)

    def _product_on_mps(self, operation, args, kwargs):
        if self.torch_version >= "2.14":
            return operation(*args, **kwargs)
        if self.macos == 14 and "out" in kwargs and kwargs["out"].storage_offset():
            return kwargs["out"]
        *added, left, right = args
        return operation(*added, left[..., :32768], right[..., :32768, :], **kwargs)

    def _attention(self, stock, q, k, v, attn_mask=None, dropout_p=0.0, *args, **options):
        attend = partial(stock, q, k, v, attn_mask, dropout_p, *args, **options)
        if q.is_cuda and self.capability == (9, 0) and q.itemsize == 2:
            if torch.backends.cuda.cudnn_sdp_enabled():
                self.cudnn_shapes.add((q.shape, k.shape))
        elif q.is_mps and torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
            with sdpa_kernel(SDPBackend.MATH):
                return attend()
        elif q.is_mps and dropout_p:
            raise NotImplementedError("Attention on MPS does not support dropout.")
        return attend()

    def _compile(self, function, **options):
        """Nothing is compiled, so the function runs as it is."""
        if self.capability < (7, 0):
            raise RuntimeError("This GPU is too old for Triton.")
        return function

    def _call(self, function, /, *args, **kwargs):
        if self._names_it(kwargs.get("device")):
            return self._place(function(*args, **kwargs | {"device": "cpu"}))
        return function(*args, **kwargs)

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
                is_recurrence = function in (torch.gru, torch.lstm) and simulated.holds(args[0])
                if is_recurrence and simulated._takes_tf32(torch.backends.cudnn.rnn):
                    args = (_in_tf32(args[0]), *args[1:])
                return simulated._call(function, *args, **kwargs or {})

        self._patch_tensors()
        self._patch_autocast()
        self._patch(torch, arange=partial(self._call, torch.arange))  # as inside F.embedding_bag
        attention = partial(self._attention, F.scaled_dot_product_attention)
        self._patch(F, scaled_dot_product_attention=attention)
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
            self._patch(torch, __version__=self.torch_version)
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
            new_tensor=lambda tensor, data: self._to(torch.tensor(data), tensor),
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
        self._patch(torch, _use_cudnn_rnn_flatten_weight=lambda: False)  # true in a build for CUDA
        self._patch(torch.backends.cuda, is_flash_attention_available=lambda: True)
        stream = mock.Mock(is_capturing=lambda: False)
        self._patch(torch.accelerator, current_stream=lambda: stream)
        self._patch(
            torch.cuda,
            init=mock.Mock(),
            get_device_name=lambda *_: CARDS.get(self.capability, "NVIDIA GPU"),
            get_device_capability=lambda *_: self.capability,
            get_device_properties=lambda *_: card,
            get_arch_list=lambda: ARCHITECTURES[self.cuda],
            is_bf16_supported=lambda **_: self.capability >= (8, 0),
            is_current_stream_capturing=lambda: False,
            Event=_Event,
            Stream=mock.Mock(),
            current_stream=mock.Mock(),
            stream=contextlib.nullcontext,
        )
        self._patch(torch, compile=self._compile)
        triton_loss = SimpleNamespace(
            cross_entropy=lambda *args: self._compile(_cross_entropy)(*args)
        )
        self._patch(kernels, triton_loss=triton_loss)
        self.callback(reset_tf32)


@cache
def _native_functions():
    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return {e["func"].partition("(")[0]: e for e in yaml.load(table.read_bytes(), loader)}


def without_kernel_on_mps(operations):
    """By the table of kernels that comes with torch."""

    def has_kernel(name):
        entry = _native_functions()[name]
        backends = "".join(entry.get("dispatch", "" if "structured_delegate" in entry else "MPS"))
        delegate = entry.get("structured_delegate")
        return "MPS" in backends or "Composite" in backends or (delegate and has_kernel(delegate))

    names = {str(op).removeprefix("aten.").removesuffix(".default") for op in operations}
    return sorted(name for name in names if "for_cpu" not in name and not has_kernel(name))


@contextlib.contextmanager
def old_driver():
    """A build for CUDA 13 under driver 550: NVML lists the card, and CUDA cannot start."""
    too_old = mock.Mock(side_effect=RuntimeError("The NVIDIA driver on your system is too old"))
    card = ("NVIDIA GeForce RTX 4090", 550, 8.9)
    patch = partial(mock.patch.multiple, create=True)
    with (
        mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"),  # as Lightning sets it
        patch(torch.cuda, _is_compiled=lambda: True, _device_count_nvml=lambda: 1),
        patch(torch.cuda, _lazy_init=too_old),
        patch(torch.cuda.random, _lazy_init=too_old),
        patch(torch._C, _cuda_getDeviceCount=lambda: 0),
        patch(torch._C, _accelerator_getAccelerator=lambda: torch.device("cuda")),
        patch(torch.version, cuda="13.0"),
        patch("steadygpt.support.devices", _ask_the_driver=lambda: card),
    ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        yield


# Each machine, and the device and the precision that a run takes there by default.
MACHINES = {
    "mac": (partial(SimulatedDevice, "mps"), "mps", "32-true"),
    "macos 14, torch 2.13": (
        partial(SimulatedDevice, "mps", torch_version="2.13.0", macos=14),
        "cpu",
        "32-true",
    ),
    "old driver": (old_driver, "cpu", "32-true"),
    "p100": (partial(SimulatedDevice, "cuda", (6, 0), cuda="12.6"), "cuda", "16-mixed"),
    "t4": (partial(SimulatedDevice, "cuda", (7, 5)), "cuda", "16-mixed"),
    "h100": (partial(SimulatedDevice, "cuda", (9, 0)), "cuda", "bf16-mixed"),
}
