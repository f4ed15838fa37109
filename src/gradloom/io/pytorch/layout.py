"""What the reader and the writer agree on."""

from __future__ import annotations

from gradloom.graph.dtypes import TENSOR_TYPES

# The older form is five pickles in a row (these two numbers, facts about the machine, the value,
# and the storages' keys), and then each storage: its count of elements, and its bytes.
MAGIC_NUMBER, PROTOCOL_VERSION = 0x1950A86A20F9469CFC6C, 1001
ZIP_START = b"PK\x03\x04"

_STORAGE_PREFIXES = {
    "float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16",
    "int64": "Long", "int32": "Int", "int16": "Short", "int8": "Char", "uint8": "Byte",
    "bool": "Bool", "complex64": "ComplexFloat", "complex128": "ComplexDouble",
}  # fmt: skip
# The class, in `torch`, that tells a storage's type.
STORAGE_CLASSES = {dtype: f"{_STORAGE_PREFIXES[dtype.name]}Storage" for dtype in TENSOR_TYPES}


def is_pytorch_file(start: bytes) -> bool:
    """By a file's first 512 bytes. In a safetensors file, JSON starts at the ninth."""
    is_pickle = b"\x80\x02" <= start[:2] <= b"\x80\x05" or start.startswith(b"L%d" % MAGIC_NUMBER)
    return (start.startswith(ZIP_START) or is_pickle or is_tar(start)) and start[8:9] != b"{"


def is_tar(start: bytes) -> bool:
    return start[257:262] == b"ustar"
