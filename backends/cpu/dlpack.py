"""DLPack for host arrays. NumPy cannot exchange bfloat16, so it travels relabelled as uint16."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitorch_ut.backends.dtypes import BFLOAT16

UNSIGNED_CODE, BFLOAT_CODE = 1, 4
# Where DLTensor.dtype.code lies in each kind of capsule, on a 64-bit machine.
CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: Any) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + CODE_OFFSETS[name])


def export_array(x: NDArray[Any], options: dict[str, Any]) -> Any:
    if x.dtype != BFLOAT16:
        return x.__dlpack__(**options)
    capsule = x.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = BFLOAT_CODE
    return capsule


class _Relabelled:
    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == BFLOAT_CODE:
            code.value, self.is_bfloat16 = UNSIGNED_CODE, True
        return capsule


def import_array(source: Any) -> NDArray[Any]:
    relabelled = _Relabelled(source)
    array = np.from_dlpack(relabelled)
    return array.view(BFLOAT16) if relabelled.is_bfloat16 else array
