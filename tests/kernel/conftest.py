import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from scr_kernels import relocate


@pytest.fixture(autouse=True)
def _interpret_without_a_gpu(request, monkeypatch):
    """As TRITON_INTERPRET=1 does, but for this kernel alone, so that it can also be compiled."""
    if torch.cuda.is_available() or request.path.name == "test_compile.py":
        return
    for name in ("relocate_kernel", "_widen", "_narrow"):
        function = interpreter.InterpretedFunction(getattr(relocate, name).fn)
        monkeypatch.setattr(relocate, name, function)
    convert = interpreter._convert_float

    # The interpreter's own cast to fp8 loses the carry when it rounds up to a power of two.
    def convert_float(values, source, target, rounding):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return convert(values, source, target, rounding)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert_float)
