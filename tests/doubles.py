"""A recording stand-in for the CUDA driver, cuBLASLt, NCCL and cuBLASMp.

It is a real shared library, generated from the extension's lists of functions, so it sees exactly
what NVIDIA's would. The extension binds each library once, so `install` needs a fresh process.
"""

import ctypes
import itertools
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

from overlap import _C

ABI = Path(__file__).parents[1] / "csrc/abi"
MOST_ARGUMENTS = 27


def declared_functions():
    """Each function's number of arguments."""
    text = "".join(path.read_text() for path in ABI.glob("*.h")).replace("\\\n", " ")
    matmul = re.search(r"#define OVERLAP_MATMUL_ARGUMENTS(.*)", text)[1]
    found = re.findall(r"X\((\w+),\s+[\w *]+\((.*?)\)\)", text)
    return {
        name: arguments.replace("OVERLAP_MATMUL_ARGUMENTS", matmul).count(",") + 1
        for name, arguments in found
    }


def build(folder):
    lines = ["long (*hook)(const char*, long*);"]
    for name, count in declared_functions().items():
        names = [f"a{index}" for index in range(count)]
        parameters = ", ".join(f"long {each}" for each in names)
        values = f"(long[{MOST_ARGUMENTS}]){{{', '.join(names)}}}"
        lines.append(f'long {name}({parameters}) {{ return hook("{name}", {values}); }}')
    path = Path(folder, "libdouble.so")
    command = ["cc", "-x", "c", "-shared", "-fPIC", "-o", path, "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    return str(path)


def _int32(word):
    return ctypes.c_int32(word).value


def _names(prefix):
    constants = _C.CONSTANTS.items()
    return {
        value: name.removeprefix(prefix) for name, value in constants if name.startswith(prefix)
    }


class Recorder:
    """`on_product` gets each matmul while its memory is alive. `statuses` makes functions fail."""

    def __init__(self, path):
        self.on_product, self._text = None, ctypes.create_string_buffer(b"refused")
        self.statuses = {"cublasMpGetStatusString": ctypes.addressof(self._text)}
        self._objects, self._handles = {}, itertools.count(4096, 256)
        signature = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long))
        self._hook = signature(self._dispatch)
        hook = ctypes.c_void_p.in_dll(ctypes.CDLL(path), "hook")
        hook.value = ctypes.cast(self._hook, ctypes.c_void_p).value
        for load in (_C.load_driver, _C.load_cublaslt, _C.load_nccl, _C.load_cublasmp):
            load(path)

    def _dispatch(self, name, words):
        if handler := getattr(self, name.decode(), None):
            handler(*words[:MOST_ARGUMENTS])
        return self.statuses.get(name.decode(), 0)

    def _create(self, destination, value):
        handle = ctypes.c_long.from_address(destination).value = next(self._handles)
        self._objects[handle] = value

    def _set(self, prefix, handle, attribute, source, size):
        value = int.from_bytes(ctypes.string_at(source, size), "little")
        self._objects[handle][_names(prefix)[_int32(attribute)]] = value

    def _report(self, operation, **matrices):
        described = {
            name: SimpleNamespace(pointer=pointer, **self._objects[layout])
            for name, (pointer, layout) in matrices.items()
        }
        self.on_product(SimpleNamespace(attributes=dict(self._objects[operation]), **described))

    def cuStreamGetCaptureInfo_v3(self, stream, status, *_):
        ctypes.c_int.from_address(status).value = 0

    def cublasLtMatmulDescCreate(self, destination, *_):
        self._create(destination, {})

    def cublasLtMatmulDescSetAttribute(self, *words):
        self._set("CUBLASLT_MATMUL_DESC_", *words[:4])

    def cublasLtMatrixLayoutCreate(self, destination, kind, rows, columns, leading, *_):
        kind = _names("CUDA_R_")[_int32(kind)]
        self._create(destination, {"type": kind, "shape": (rows, columns), "leading": leading})

    def cublasLtMatmulAlgoGetHeuristic(self, *words):
        ctypes.c_int.from_address(words[9]).value = 1

    def cublasLtMatmul(self, *words):
        self._report(words[1], A=words[3:5], B=words[5:7], C=words[8:10], D=words[10:12])

    cublasMpMatmulDescriptorCreate = cublasLtMatmulDescCreate

    def cublasMpMatmulDescriptorSetAttribute(self, *words):
        self._set("CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_", *words[:4])

    def cublasMpMatrixDescriptorCreate(self, rows, columns, mb, nb, _r, _c, leading, kind, *words):
        kind = _names("CUDA_R_")[_int32(kind)]
        layout = {"type": kind, "shape": (rows, columns), "block": (mb, nb), "leading": leading}
        self._create(words[1], layout)

    def cublasMpMatmul(self, *words):
        self._report(words[1], A=words[6:10:3], B=words[10:14:3], D=words[19:23:3])
