"""Calls the kernels' real host code, and runs on a Gpu whatever it launches through runtime.cpp."""

import ctypes
import functools

import numpy as np

from gpu.interpreter import build
from gpu.interpreter.kernel import Kernel

parse = functools.lru_cache(16)(Kernel)


class HostError(Exception):
    """The message that an entry point returned."""


class Launch(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        *[(name, ctypes.c_uint * 3) for name in ("grid", "block", "cluster")],
        ("shared_bytes", ctypes.c_size_t),
    )


ON_LAUNCH = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.POINTER(Launch))
CLUSTERS_THAT_FIT = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int)


class Settings(ctypes.Structure):
    _fields_ = (
        ("on_launch", ON_LAUNCH),
        ("clusters_that_fit", CLUSTERS_THAT_FIT),
        *[(name, ctypes.c_int) for name in ("device", "major", "ptx_version")],
        ("refuse_tensor_maps", ctypes.c_bool),
        ("hide_driver", ctypes.c_bool),
        ("registered", ctypes.c_void_p),
        ("registered_bytes", ctypes.c_size_t),
    )


def _word(argument):
    if isinstance(argument, list):
        return (ctypes.c_int64 * len(argument))(*(_word(item).value for item in argument))
    return ctypes.c_int64(argument.ctypes.data if isinstance(argument, np.ndarray) else argument or 0)


class Host:
    """The functions of entries/`entry`, linked with the CMake target "cuda_kernels" or "fused_gemm".

    `refuse_tensor_maps` makes cuTensorMapEncodeTiled fail, and `hide_driver` the search for that function.
    `device`, `major`, `ptx_version` and `clusters_that_fit(blocks, threads)` answer the runtime's queries, the last
    with an error if it is negative. `launches` lists the name, the grid and the cluster of each launch so far.
    """

    def __init__(self, entry, target=None):
        path, modules = build.link(entry, target)
        self.library, self.modules = ctypes.CDLL(str(path)), list(modules)
        self.refuse_tensor_maps = self.hide_driver = False
        self.device, self.major, self.ptx_version = 0, 9, 90
        self.clusters_that_fit = lambda blocks, threads: 132 // blocks
        self.launches = []

    def edit(self, change):
        """Plants a fault: `change` takes the text of a module and returns another."""
        changed = list(map(change, self.modules))
        assert changed != self.modules, "the edit found nothing to change"
        self.modules = changed

    def call(self, gpu, name, *arguments):
        """Arguments are 64 bits each: integers, arrays, None, or lists of those, which become C arrays."""
        settings, errors = Settings.in_dll(self.library, "settings"), []

        @ON_LAUNCH
        def on_launch(launch):
            try:
                self._launch(gpu, launch.contents, settings)
            except BaseException as error:  # an exception cannot pass through C, so it is raised afterwards
                errors.append(error)
            return not errors

        settings.on_launch, settings.clusters_that_fit = on_launch, CLUSTERS_THAT_FIT(self.clusters_that_fit)
        settings.device, settings.major, settings.ptx_version = self.device, self.major, self.ptx_version
        settings.refuse_tensor_maps, settings.hide_driver = self.refuse_tensor_maps, self.hide_driver
        function = self.library[name]
        function.restype = ctypes.c_char_p
        message = function(*map(_word, arguments))
        if errors:
            raise errors[0]
        if message:
            raise HostError(message.decode())

    def _launch(self, gpu, launch, settings):
        name = launch.name.decode()
        self.launches.append((name, tuple(launch.grid), tuple(launch.cluster)))
        (module,) = [text for text in self.modules if f".entry {name}(" in text]
        kernel = parse(module, name)
        if settings.registered:
            gpu.map(
                np.ctypeslib.as_array((ctypes.c_uint8 * settings.registered_bytes).from_address(settings.registered))
            )
        sizes = kernel.parameters.sizes.values()
        gpu.launch(
            kernel,
            *[ctypes.string_at(launch.arguments[at], size) for at, size in enumerate(sizes)],
            grid=tuple(launch.grid),
            block=tuple(launch.block),
            cluster=tuple(launch.cluster) if any(launch.cluster) else None,
            shared_bytes=launch.shared_bytes,
        )
