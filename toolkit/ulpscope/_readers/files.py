"""Detects a file's format, and reads it with that format's reader."""

import functools
import io
import json
import math
import re
from collections.abc import Callable
from typing import IO

import numpy as np

from ulpscope._arrays.blocks import mapped
from ulpscope._arrays.convert import to_array
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, is_integer, is_storage_only, is_supported
from ulpscope._arrays.printed import Printed
from ulpscope._common.errors import UlpscopeError, asking_for
from ulpscope._common.text import NOT_TEXT, PICKLE, Source, decode_start, decoded, is_pickle, reading

from . import binary, documents, prints
from .binary import Shape
from .limits import MAX_TEXT, Entries, NoNumbers, Unread, attempt
from .numbers import is_number, stated_dtype, tidy
from .tables import table

SUFFIXES = {
    **{".npy": ".npy", ".npz": ".npz", ".safetensors": "safetensors", ".json": "JSON"},
    **dict.fromkeys((".pt", ".pth"), "torch"),
    **dict.fromkeys((".pb", ".tensorproto"), "ONNX TensorProto"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "text"),
    **dict.fromkeys((".bin", ".raw"), "raw"),
}
# These need not begin with a signature.
_CONTAINERS = {
    ".mat": "a MATLAB file",
    ".h5": "an HDF5 file",
    ".hdf5": "an HDF5 file",
    ".gguf": "a GGUF file",
    ".onnx": "an ONNX model",
}
_INSTEAD = {
    ".pt": ". If torch before 1.6 saved it, save it again",
    ".pd": ". If you trust it, convert it: np.savez('out.npz', **paddle.load(path, return_numpy=True))",
}
# Of the first bytes of a text file, this share may be in another encoding, such as Latin-1 in a header.
_SNIFFED, _MOST_UNDECODED = 512, 0.05
_NOISE = re.compile(r"```[a-z]*$|\x1b\[[0-9;]{0,20}m", re.M)
_LIBTORCH = re.compile(r"\n\[ (?:CPU|CUDA|MPS)(\w+)Type\{([\d,]{0,200})\} \]\s*$")
_C_TYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}


def _by_content(stream: IO[bytes], suffix: str) -> str | None:
    start = stream.read(16)
    size = stream.seek(0, io.SEEK_END)
    if start.startswith(b"\x93NUMPY"):
        return ".npy"
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "torch" if binary.is_torch(stream) else ".npz"
    if start[8:9] == b"{" and 2 <= int.from_bytes(start[:8], "little") < 2**27:
        return "safetensors"
    if other := next(
        (kind for magic, kind in NOT_TEXT.items() if start.startswith(magic)), _CONTAINERS.get(suffix)
    ):
        raise NoNumbers(f"it is {other}, which ulpscope does not read. Save its arrays with np.savez")
    if not is_pickle(start):
        return None
    stream.seek(size - 1)
    return "pickle" if stream.read(1) == b"." else "pickle's start"


def _is_text(start: bytes) -> bool:
    """Whether a file with no telling name or magic number is gzipped, or is text with a number in it."""
    _, seen = decode_start(start)
    # A short file is too small a sample for the share of undecodable bytes.
    decodes = len(start) < _SNIFFED or seen.count("\ufffd") <= _MOST_UNDECODED * len(seen)
    readable = decodes and not re.search("[\0-\b\x0e-\x1a]", seen)
    has_number = bool(re.search("[0-9]|nan|inf|true|false", seen, re.I))
    return start.startswith(b"\x1f\x8b") or (readable and has_number)


def _kind(stream: IO[bytes], suffix: str, dtype: np.dtype | None, shape: Shape) -> str:
    label, content = SUFFIXES.get(suffix), _by_content(stream, suffix)
    if not stream.seek(0, io.SEEK_END) and not (label == "raw" and shape and 0 in shape):
        raise UlpscopeError("it is empty")
    stream.seek(0)
    if content in ("pickle", "pickle's start"):
        # Raw values can begin as a pickle does.
        if label in ("raw", None) and dtype is not None and (shape is not None or content != "pickle"):
            return "raw"
        raise NoNumbers(f"it is {PICKLE}{_INSTEAD.get(suffix[:3], '')}")
    if content and label not in (content, "raw", None):
        raise UlpscopeError(f"it is named {suffix}, but is a {content} file. Rename it")
    if not content and label in (".npy", ".npz", "torch"):
        raise UlpscopeError(f"it is named {suffix}, but does not begin as such a file does")
    return content or label or ("text" if _is_text(stream.read(_SNIFFED)) else "raw")


def _text(stream: IO[bytes], name: str, is_json: bool, dtype: np.dtype | None, shape: Shape) -> Entries:
    text = decoded(stream).read(MAX_TEXT + 1)
    if len(text) > MAX_TEXT:
        raise UlpscopeError(f"it has more than {MAX_TEXT // 2**20} MiB of text. Save it as .npy")
    text = tidy(_NOISE.sub("", text) if "```" in text or "\x1b" in text else text)
    if not (first := re.search(r"\S", text)):
        raise UlpscopeError("it is empty")
    if not is_json and re.match(r"\s*\{[\s{]*[-+.\d]", text):
        return prints.pasted(text.translate(str.maketrans("{}", "[]")).rstrip("; \n"), dtype)
    if is_json or first[0] in "{[":
        try:
            return documents.from_json(text, dtype)
        except json.JSONDecodeError as error:
            if is_json or first[0] == "{":
                raise UlpscopeError(f"it is truncated, damaged or no JSON ({error})") from error
    if prints.is_printed(text):
        return prints.pasted(text, dtype)
    if end := _LIBTORCH.search(text, max(len(text) - 300, 0)):
        dtype = stated_dtype(_C_TYPES.get(end[1], end[1].lower()))
        found = table(text[: end.start() + 1], dtype, name, any_layout=True)
        return _shaped(found, tuple(map(int, re.findall(r"\d+", end[2]))))
    # Words as wide as the dtype, of which some are no decimal numbers, are its bits.
    word = rf"\b[0-9a-fA-F]{{{2 * dtype.itemsize if dtype else 0}}}\b"
    if (
        dtype
        and re.fullmatch(rf"(?:[\s,]*+{word})++[\s,]*", text)
        and not all(map(is_number, re.findall(word, text)))
    ):
        text = re.sub(word, r"0x\g<0>", text)
    return prints.indexed(text, dtype) or table(text, dtype, name, any_layout=shape is not None)


def _shaped(found: Entries, shape: Shape) -> Entries:
    if shape is None or not isinstance(x := found.get(""), np.ndarray):
        return found
    if x.size != (size := math.prod(shape)):
        raise UlpscopeError(f"it holds {x.size:,} values, but the shape {shape} takes {size:,}")
    return found | {"": x.reshape(shape)}


def _resolved(x: Array, dtype: np.dtype | None) -> Array:
    """View integers and void data as the `dtype` whose bits they hold. Other arrays stay as they are."""
    if isinstance(x, Printed | Unread):
        return x
    if x.dtype.kind == "V" and not is_supported(x.dtype):
        if dtype is None or dtype.itemsize != x.itemsize:
            guess = {1: "formats of up to 8 bits", 2: "bfloat16"}.get(x.itemsize, "another format")
            cause = f"it holds unnamed {8 * x.itemsize}-bit values, as NumPy saves {guess}"
            raise asking_for(f"{cause}. Say which with", "dtype")
        return to_array(x.view(dtype))
    x = to_array(x)
    if x.dtype.kind == "b":
        return x.view(np.uint8).astype(bool)  # a byte other than 0 and 1 would be unequal to True
    if dtype is None or x.itemsize != dtype.itemsize:
        return x
    kinds = "iu" if is_storage_only(dtype) else "" if is_integer(dtype) else "u"
    return to_array(x.view(dtype)) if x.dtype.kind in kinds else x


def read_file(source: Source, dtype: np.dtype | None, shape: Shape) -> Entries:
    """`dtype` and `shape` apply where the file does not give its own."""
    with reading(source.name), source.open() as opened, ieee():
        stream = opened if opened.seekable() else io.BytesIO(opened.read(MAX_TEXT + 1))
        if stream is not opened and len(stream.getbuffer()) > MAX_TEXT:  # type: ignore[attr-defined]
            raise UlpscopeError(f"a pipe may carry {MAX_TEXT // 2**20} MiB. Save it to a file")
        kind = _kind(stream, source.suffix, dtype, shape)
        stream.seek(0)
        pages = mapped(stream) if source.mapped and source.path else None
        readers: dict[str, Callable[[], Entries]] = {
            ".npy": lambda: {"": binary.npy(stream, pages=pages)},
            ".npz": lambda: binary.npz(stream),
            "safetensors": lambda: binary.safetensors_file(stream, pages),
            "torch": lambda: binary.torch_file(stream),
            "ONNX TensorProto": lambda: {"": binary.tensor_proto(stream)},
            "raw": lambda: _shaped({"": binary.raw(stream, dtype, shape, pages)}, shape),
            "text": lambda: _shaped(_text(stream, source.name, False, dtype, shape), shape),
            "JSON": lambda: _shaped(_text(stream, source.name, True, dtype, shape), shape),
        }
        return {
            name: attempt(functools.partial(_resolved, x, dtype)) if name else _resolved(x, dtype)
            for name, x in readers[kind]().items()
        }
