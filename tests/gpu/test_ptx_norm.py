"""The norm kernels' PTX on the interpreter, against float64."""

import numpy as np
import pytest

from gpu.interpreter import Gpu, Host, from_bf16, to_bf16

pytestmark = pytest.mark.cpu
# name: (cuda::Dtype, conversion to its bits, conversion back, the allowed error relative to the largest value)
DTYPES = {
    "float32": (1, np.float32, np.asarray, 1e-6),
    "bfloat16": (2, to_bf16, from_bf16, 2**-8),
    "float16": (3, np.float16, np.asarray, 2**-11),
}


def reference(x, weight, bias, dy, centred):
    def mean(values):
        return values.mean(1, keepdims=True)

    deviations = x - centred * mean(x)
    scale = 1 / np.sqrt(mean(deviations**2) + 1e-5)
    normed, scaled = deviations * scale, dy * weight
    dx = (scaled - centred * mean(scaled) - normed * mean(scaled * normed)) * scale
    return {"y": normed * weight + bias, "dx": dx, "dweight": (dy * normed).sum(0), "dbias": dy.sum(0)}


@pytest.mark.parametrize(
    ("rows", "width", "centred", "dtype"),
    [(5, 1024, True, "bfloat16"), (3, 77, False, "float32"), (4, 520, True, "float16")],
)
def test_forward_and_backward_are_right_within_rounding(rows, width, centred, dtype):
    code, narrow, widen, tolerance = DTYPES[dtype]
    host, gpu, random = Host("norm.cpp", "cuda_kernels"), Gpu(), np.random.default_rng(0)
    inputs = [gpu.array(narrow(random.normal(1, 1, shape))) for shape in ((rows, width), width, width, (rows, width))]
    expected = reference(*(widen(values).astype(np.float64) for values in inputs), centred)
    outputs = [gpu.array(narrow(np.full(values.shape, np.nan))) for values in expected.values()]
    scratch = [gpu.array(np.full(shape, np.nan, np.float32)) for shape in ((rows, 2), (rows, 2, width))]
    host.call(gpu, "forward_and_backward", rows, width, centred, code, *inputs, *outputs, *scratch)
    for output, (name, values) in zip(outputs, expected.items()):
        assert np.abs(widen(output) - values).max() <= tolerance * np.abs(values).max(), name
