"""Tensor maps. Their 128 bytes are opaque to a kernel, so the layout is ours: `TensorMap` in runtime.cpp."""

import numpy as np

from gpu.interpreter.faults import Fault
from gpu.interpreter.memory import swizzled

MAGIC = 0x7E45
LAYOUT = np.dtype(
    [
        ("base", "u8"),
        *[(name, "u2") for name in ("magic", "rank", "element_bytes", "swizzle_bytes")],
        ("sizes", "u8", 5),
        ("strides", "u8", 4),
        ("box", "u8", 5),
    ]
)


def tensor_map(array, box, swizzle_bytes=0):
    """The map of an array of the GPU's, for tests with no host code. `box` has the array's order of axes."""
    fields = np.zeros(1, LAYOUT)
    fields[0] = (array.ctypes.data, MAGIC, array.ndim, array.itemsize, swizzle_bytes, 0, 0, 0)
    for name, values in {"sizes": array.shape, "strides": array.strides[:-1], "box": box}.items():
        fields[name][0, : len(values)] = values[::-1]
    return fields.tobytes()


class Box:
    """The elements that one copy moves. `corner` and `shape` have the innermost axis first, as in PTX."""

    def __init__(self, gpu, descriptor, corner, shared_offset):
        fields, rank = descriptor.view(LAYOUT)[0], len(corner)
        if fields["magic"] != MAGIC:
            raise Fault("a bulk copy by a tensor map that was never encoded")
        if fields["rank"] != rank:
            raise Fault(f"a {rank}D bulk copy by a {fields['rank']}D tensor map")
        size = int(fields["element_bytes"])
        self.base, self.corner, self.shape = int(fields["base"]), corner, fields["box"][:rank].tolist()
        self.dtype = np.dtype(f"u{size}")
        points = np.indices(self.shape[::-1]).reshape(rank, -1)[::-1] + np.array(corner)[:, None]
        self.inside = ((points >= 0) & (points < np.array(fields["sizes"][:rank].tolist())[:, None])).all(0)
        self.places = swizzled(shared_offset + size * np.arange(len(self.inside)), int(fields["swizzle_bytes"])) // size
        addresses = self.base + np.array([size, *fields["strides"][: rank - 1].tolist()]) @ points[:, self.inside]
        start, memory = gpu.buffer_at(int(addresses.min())) if len(addresses) else (0, np.zeros(0, np.uint8))
        if len(addresses) and addresses.max() + size > start + len(memory):
            raise Fault("a global access out of bounds")
        self._memory, self._indices = memory.view(self.dtype), (addresses - start) // size

    def read_global(self):
        """Returns the box's elements, with zeros for those outside the tensor."""
        data = np.zeros(len(self.inside), self.dtype)
        data[self.inside] = self._memory[self._indices]
        return data

    def write_global(self, data):
        self._memory[self._indices] = data[self.inside]

    def shared_of(self, block):
        """The block's memory as elements, for `places` to index."""
        memory = block.shared.view(self.dtype)
        if self.places.max() >= len(memory):
            raise Fault("a shared access out of bounds")
        return memory
