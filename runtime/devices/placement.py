"""The devices that one program runs on."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from braze.dialects.graph import Module
from braze.dialects.mlir.lowered import is_lowered
from braze.dialects.ops.loop import is_scheduled
from braze.dialects.target import Cpu, Gpu, Target
from braze.dialects.types import TensorType
from braze.runtime.cache.disk import Bundle
from braze.runtime.compat import torch_adapter
from braze.runtime.devices.cpu import Processor, host_target
from braze.runtime.devices.interface import Device
from braze.runtime.devices.simulator.launcher import Shadow, Simulator

if TYPE_CHECKING:
    from braze.runtime.devices.cuda import launcher


def _indexed(device: torch.device | str | int) -> torch.device:
    device = torch.device(device)
    if device.type != "cuda":
        return torch.device(device.type)
    if not torch.cuda.is_available():
        raise ValueError(f"there is no GPU to run on {device}: choose the device 'cpu'")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no device {device}: the last GPU is cuda:{torch.cuda.device_count() - 1}")
    torch.cuda.init()
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def _check_schedules(module: Module, natively: bool) -> None:
    """Kernels that are already scheduled for a CPU run nowhere else, and once lowered, only on that kind of CPU."""
    if isinstance(module.target, Cpu) and any(map(is_scheduled, module.kernels.values())):
        if not natively:
            raise ValueError("the program is scheduled for a CPU, so it runs neither on a GPU nor under 'simulate'")
        if module.target.arch != host_target().arch and any(map(is_lowered, module.kernels.values())):
            raise ValueError(f"the program is lowered for {module.target.arch}, and this CPU is {host_target().arch}")


class Machine:
    """`device` is the program's own: that of every tensor whose type names none."""

    def __init__(
        self,
        module: Module,
        device: torch.device | str | int | None,
        simulate: str | None,
        bundle: Bundle | None = None,
    ) -> None:
        named = module.attrs.get("braze.device")
        usual = "cuda" if simulate is None and torch.cuda.is_available() else "cpu"
        self.device = _indexed(device if device is not None else named or usual)
        # Calls' arguments name the device that the program was traced on.
        self.moved = {named: self.device} if named else {}
        self._simulate = None if simulate is None else Target.named(simulate)
        self._gpus: dict[int, launcher.CudaDevice] = {}
        self.simulator: Simulator | None = None
        if isinstance(self._simulate, Cpu):
            raise ValueError(f"the option 'simulate' takes a GPU architecture such as sm_90, not '{simulate}'")
        _check_schedules(module, natively=simulate is None and self.device.type == "cpu")
        # On CPU tensors, kernels that are already scheduled for a GPU can only be simulated.
        for_gpu = not isinstance(module.target, Cpu) and any(map(is_scheduled, module.kernels.values()))
        self._processor = Processor(bundle) if simulate is None and not for_gpu else None

    def target(self) -> Target | None:
        if self.device.type != "cuda":
            return host_target() if self._processor else self._simulate
        properties = torch.cuda.get_device_properties(self.device)
        return Gpu(f"sm_{properties.major}{properties.minor}", properties.multi_processor_count)

    @property
    def has_graphs(self) -> bool:
        """Whether its work can be captured and replayed."""
        return self.device.type == "cuda"

    def place(self, type: TensorType) -> torch.device:
        return self._named(type.device)

    def _named(self, name: str | None) -> torch.device:
        return self.device if name is None else _indexed(name)

    def runner(self, name: str | None) -> Device:
        """What runs the kernels that name this device."""
        device = self._named(name)
        if device.type == "cuda":
            if device.index not in self._gpus:
                # The CUDA bindings are not installed everywhere.
                from braze.runtime.devices.cuda import launcher

                self._gpus[device.index] = launcher.CudaDevice(device)
            return self._gpus[device.index]
        if device.type != "cpu":
            raise ValueError(f"Braze runs kernels on the CPU and on CUDA GPUs, not on {device}")
        if self._processor:
            return self._processor
        if self.simulator is None:
            self.simulator = Simulator(self._simulate.capability if isinstance(self._simulate, Gpu) else None)
        return self.simulator

    def shadow(self, type: TensorType) -> Shadow | None:
        return self.simulator.shadow if self.simulator and self.place(type).type == "cpu" else None

    def allocator(self, type: TensorType) -> Callable[..., torch.Tensor] | None:
        """The quick way to allocate, where there is one."""
        device = self.place(type)
        if device.type == "cpu":
            return torch_adapter.empty_cpu
        return torch_adapter.empty_cuda if device.type == "cuda" and device == self.device else None

    def other_gpu(self, name: str | None) -> int | None:
        """The GPU to switch to, for a kernel that names this device."""
        device = self._named(name)
        return device.index if device.type == "cuda" and device != self.device else None

    def device_guard(self, constant: Callable[[Any], str]) -> list[str]:
        """The first lines of a program, which make its GPU the current one."""
        if self.device.type != "cuda":
            return []
        return [
            f"if {constant(torch_adapter.cuda_queries()[0])}() != {self.device.index}:",
            f"    with {constant(torch.cuda.device)}({self.device.index}):",
            "        return run(arguments, constraints)",
        ]

    def streams(self, constant: Callable[[Any], str]) -> list[str]:
        """Code for the current stream of each GPU that runs kernels."""
        return [f"{constant(runner.current_stream)}({index})" for index, runner in self._gpus.items()]
