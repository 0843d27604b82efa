"""The few calls of the CUDA driver API that make a context and fill it. Any of them can hang, so use a child."""

from __future__ import annotations

import ctypes
import uuid
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_ulonglong, c_void_p
from typing import Any, NamedTuple

LIBRARY = "libcuda.so.1"
OUT_OF_MEMORY, STUB_LIBRARY, DEVICE_UNAVAILABLE, NO_DEVICE = 2, 34, 46, 100
SYSTEM_NOT_READY, SYSTEM_DRIVER_MISMATCH = 802, 803
ATTRIBUTE_MPS_ENABLED = 133

# cuda.h renames some calls with macros. Without _v2, their sizes and pointers have 32 bits.
PROTOTYPES: dict[str, list[Any]] = {
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetUuid": [c_char_p, c_int],  # Under MIG, _v2 names the instance and not the GPU.
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuMemAlloc_v2": [POINTER(c_ulonglong), c_size_t],
    "cuMemsetD8_v2": [c_ulonglong, c_ubyte, c_size_t],
    "cuCtxSynchronize": [],
}
REASONS_TO_SKIP = {
    STUB_LIBRARY: f"{LIBRARY} is the CUDA toolkit's stub, and not a driver",
    NO_DEVICE: "CUDA finds no GPU. None is present, the driver is not loaded, or CUDA_VISIBLE_DEVICES hides them",
}
ADVICE = {
    OUT_OF_MEMORY: "Ask for less with --mib, or choose another GPU with --device",
    DEVICE_UNAVAILABLE: "The GPU is busy or reserved. Choose another with --device",
    SYSTEM_NOT_READY: "On an NVSwitch machine, start nvidia-fabricmanager",
    SYSTEM_DRIVER_MISMATCH: "libcuda and the loaded driver are of different versions. Reload the driver, or reboot",
}


class NoGpu(Exception):
    """There is nothing to check here. The message says why."""


class CudaError(Exception):
    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class Device(NamedTuple):
    name: str
    uuid: str  # As NVML writes it. CUDA's order of GPUs is neither NVML's nor that of the minors.
    cuda_version: str
    mps: bool


class Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise NoGpu(f"there is no NVIDIA driver to load ({error})") from None
        self._device = c_int()
        try:
            self._call("cuInit", 0)
        except CudaError as error:
            if error.code in REASONS_TO_SKIP:
                raise NoGpu(REASONS_TO_SKIP[error.code]) from None
            raise

    def count(self) -> int:
        if not (count := self._number("cuDeviceGetCount")):
            raise NoGpu(REASONS_TO_SKIP[NO_DEVICE])
        return count

    def choose(self, ordinal: int) -> Device:
        self._call("cuDeviceGet", byref(self._device), ordinal)
        name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        self._call("cuDeviceGetName", name, len(name), self._device)
        self._call("cuDeviceGetUuid", identity, self._device)
        version = self._number("cuDriverGetVersion")
        try:
            mps = bool(self._number("cuDeviceGetAttribute", ATTRIBUTE_MPS_ENABLED, self._device))
        except CudaError:  # Older drivers lack the attribute.
            mps = False
        return Device(
            name.value.decode(errors="replace"),
            f"GPU-{uuid.UUID(bytes=identity.raw)}",
            f"{version // 1000}.{version % 1000 // 10}",
            mps,
        )

    def fill(self, size: int) -> None:
        """Take `size` bytes of the chosen GPU for good. Writing to them makes sure that they are backed."""
        context, memory = c_void_p(), c_ulonglong()
        self._call("cuDevicePrimaryCtxRetain", byref(context), self._device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuMemAlloc_v2", byref(memory), size)
        self._call("cuMemsetD8_v2", memory, 1, size)
        self._call("cuCtxSynchronize")

    def _number(self, name: str, *arguments: object) -> int:
        result = c_int()
        self._call(name, byref(result), *arguments)
        return result.value

    def _call(self, name: str, *arguments: object) -> None:
        if code := self._result(name, *arguments):
            text = c_char_p()
            self._result("cuGetErrorName", code, byref(text))
            advice = f". {ADVICE[code]}" if code in ADVICE else ""
            raise CudaError(f"{name} gave {(text.value or b'error').decode()} ({code}){advice}", code)

    def _result(self, name: str, *arguments: object) -> int:
        try:
            function = self._library[name]
        except AttributeError:
            raise CudaError(f"{LIBRARY} has no {name}. The driver is too old") from None
        function.argtypes, function.restype = PROTOTYPES[name], c_int
        return int(function(*arguments))
