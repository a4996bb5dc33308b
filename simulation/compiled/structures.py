"""The structures of kernels.h."""

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any

from torch import Tensor


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _WithTensors(Structure):
    def __init__(self, **values: Tensor | float | None) -> None:
        """A tensor becomes a pointer to its values, and is kept alive."""
        self.tensors = {name: v.contiguous() for name, v in values.items() if isinstance(v, Tensor)}
        pointers = {name: tensor.data_ptr() for name, tensor in self.tensors.items()}
        super().__init__(**values | pointers)


class Layer(_WithTensors):
    _fields_ = (
        *_fields(c_int64, "inputs outputs weight bias relu reads gives padded positions window"),
        *_fields(c_void_p, "places taps origins windows"),
    )


class Optimizer(_WithTensors):
    _fields_ = (
        *_fields(c_void_p, "weights first second anchor offset"),
        *_fields(c_int64, "shared"),
        *_fields(c_double, "pull decay beta1 beta2 epsilon"),
        *_fields(c_int64, "nesterov decouples_decay steps"),
        *_fields(c_double, "rate"),
    )


class Steps(_WithTensors):
    _fields_ = (
        *_fields(c_int64, "count loss"),
        *_fields(c_void_p, "sizes rates inputs labels class_weights losses"),
    )
