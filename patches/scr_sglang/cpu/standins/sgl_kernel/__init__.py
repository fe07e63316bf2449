"""This stands in for SGLang's kernel package, which cannot be imported without a CUDA driver.

Any name can be imported from it or from a submodule. Calling one that the CPU mode has no
PyTorch function for is an error.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch

from scr_sglang.cpu import linear_attention, speculation

_KERNELS = {
    name: value
    for name, value in (vars(linear_attention) | vars(speculation)).items()
    if name.endswith(("_cpu", "_tree_mask"))
}
# Gemma 4's module looks these up as it is imported.
_UNUSED = (
    "gemma_qkv_rmsnorm_cpu",
    "gemma_rmsnorm_residual_scalar_cpu",
    "gemma_dual_rmsnorm_residual_scalar_cpu",
    "gemma4_fused_routing_cpu",
    "gemma_routing_post_topk_cpu",
)


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"The portable CPU mode has no kernel {name}; this needs a GPU.")

    return _KERNELS.get(name, missing)


class _Submodules:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        # SGLang has a fallback for `scalar_type`, which it takes if the import fails.
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = __getattr__


sys.meta_path.append(_Submodules())
vars(torch.ops.sgl_kernel).update(_KERNELS)
vars(torch.ops.sgl_kernel).update({name: __getattr__(name) for name in _UNUSED})
