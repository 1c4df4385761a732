"""Binary array files. Each header is checked against the file before anything is allocated."""

import hashlib
import io
import json
import math
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np
import safetensors

from ulpscope._arrays.convert import to_array
from ulpscope._arrays.formats import DTYPES, FLOATS, Array, bits_of, little_endian
from ulpscope._arrays.frameworks.bits import is_held_as_bits, unpacked
from ulpscope._common.errors import UlpscopeError, asking_for
from ulpscope._common.text import PICKLE

from .limits import MAX_TEXT, MAX_UNPACKED, Entries, NoNumbers, Unread, attempt, check_shape, collected, named

Arrays = Array | dict[str, Array]
Shape = tuple[int, ...] | None
METADATA = "__metadata__"
_KINDS = {"I": "int", "U": "uint", "C": "complex"}
_SAFETENSORS = {f"{code}{n}": f"{kind}{n}" for code, kind in _KINDS.items() for n in (8, 16, 32, 64)}
_SAFETENSORS |= {"BOOL": "bool"} | {form.safetensors: name for name, form in FLOATS.items()}
_ONNX = {FLOATS[name].onnx if name in FLOATS else name.upper(): name for name in DTYPES}


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into one error, and silence its warnings."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (UlpscopeError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:120] or type(error).__name__
        raise UlpscopeError(f"it is truncated, damaged or no {what} ({cause})") from error


def _size(stream: IO[bytes]) -> int:
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    return size


def _read_array(stream: IO[bytes], dtype: np.dtype, size: int, pages: Array | None) -> Array:
    """Read the next `size` bytes as an array. `pages` is the whole file, if that is memory-mapped."""
    if pages is not None:
        return pages[stream.tell() :][:size].view(dtype)
    data = np.empty(size, np.uint8)
    for start in range(0, size, 2**24):
        if len(chunk := stream.read(min(size - start, 2**24))) < min(size - start, 2**24):
            raise UlpscopeError("it is truncated")
        data[start : start + len(chunk)] = np.frombuffer(chunk, np.uint8)
    return data.view(dtype)


def _values(data: Array, dtype: np.dtype, count: int) -> Array:
    """The `count` values in these bytes, which are packed if there are fewer bytes than values."""
    if data.size < count:
        data = unpacked(data, bits_of(dtype))[:count]
    return little_endian(data.view(dtype))


def npy(stream: IO[bytes], size: int | None = None, pages: Array | None = None) -> Array:
    size = _size(stream) if size is None else size
    with _parsing(".npy file"):
        major, _ = np.lib.format.read_magic(stream)
        prefix = stream.read(2 if major == 1 else 4)
        # NumPy writes float8_e5m2 under a name that it cannot read back.
        header = stream.read(min(int.from_bytes(prefix, "little"), 2**16)).replace(b"'<f1'", b"'|V1'")
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(io.BytesIO(prefix + header))
    if dtype.hasobject:
        raise NoNumbers(f"its objects are in {PICKLE}")
    if dtype.kind not in "biufcV" or dtype.names or dtype.shape or not dtype.itemsize:
        raise NoNumbers(f"it holds {dtype!s:.80}, not numbers")
    needed, held = check_shape(shape, dtype.itemsize), size - 8 - len(prefix + header)
    if needed > held:
        raise UlpscopeError(f"it is truncated: its header claims {needed:,} bytes, but {held:,} follow")
    if needed < held:
        raise UlpscopeError(f"{held - needed:,} bytes follow its array; save several arrays with np.savez")
    return _read_array(stream, dtype, needed, pages).reshape(shape, order="F" if fortran else "C")


def _checked_zip(stream: IO[bytes]) -> zipfile.ZipFile:
    size, archive = _size(stream), zipfile.ZipFile(stream)
    members = archive.infolist()
    stored = [each for each in members if each.compress_type == zipfile.ZIP_STORED]
    if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in members):
        raise UlpscopeError("it is compressed in a way that neither NumPy nor torch writes")
    if (plain := sum(each.file_size for each in stored)) > size:
        raise UlpscopeError(f"it is damaged: its index claims {plain:,} bytes, but it has {size:,}")
    if sum(each.file_size for each in members) - plain > MAX_UNPACKED:
        raise UlpscopeError(f"it unpacks to more than {MAX_UNPACKED // 2**30} GiB; save it uncompressed")
    return archive


def is_torch(stream: IO[bytes]) -> bool:
    with _parsing("zip archive"):
        return any(name.endswith("/data.pkl") for name in _checked_zip(stream).namelist())


def npz(stream: IO[bytes]) -> Entries:
    def member(info: zipfile.ZipInfo) -> Array | Unread:
        try:
            with archive.open(info) as inner:
                if not (info.filename.endswith(".npy") or archive.open(info).read(6) == b"\x93NUMPY"):
                    raise NoNumbers("it is no .npy file")
                return npy(inner, info.file_size)
        except NoNumbers as error:
            return Unread(str(error), hashlib.sha256(archive.read(info)).digest())
        except UlpscopeError as error:
            raise error.reworded(lambda text: f"in {info.filename!r:.80}, {text}") from error

    with _parsing(".npz file"):
        archive = _checked_zip(stream)
        infos = [each for each in archive.infolist() if not each.filename.startswith("__MACOSX/")]
        return collected((x.filename.removesuffix(".npy"), member(x)) for x in infos if not x.is_dir())


def safetensors_file(stream: IO[bytes], pages: Array | None = None) -> Entries:
    size = _size(stream)
    if (claimed := int.from_bytes(stream.read(8), "little")) > size - 8:
        claim = f"its header claims {claimed:,} of {size:,} bytes"
        raise UlpscopeError(f"it is truncated or no safetensors file: {claim}")

    def tensor(name: str, entry: dict[str, Any]) -> tuple[str, Array | Unread]:
        if (dtype := _SAFETENSORS.get(entry["dtype"])) is None:
            content = entry["dtype"], entry["shape"], hashlib.sha256(entry["data"]).digest()
            return name, Unread(f"it has the unsupported dtype {entry['dtype']}", content)
        check_shape(entry["shape"], 1)
        data = np.frombuffer(entry["data"], np.uint8)
        return name, _values(data, DTYPES[dtype], math.prod(entry["shape"])).reshape(entry["shape"])

    with _parsing("safetensors file"):
        header = json.loads(stream.read(min(claimed, MAX_TEXT)))
        if pages is None:
            stream.seek(0)
            items = sorted(safetensors.deserialize(stream.read()))
        else:
            # The library checks the header against the file, but would copy the tensors.
            names = sorted(safetensors.safe_open(stream.name, "numpy").keys())
            data = pages[8 + claimed :]
            items = [(x, header[x] | {"data": data[slice(*header[x]["data_offsets"])]}) for x in names]
        found = collected(tensor(*item) for item in items)
    # "format" only names the library that wrote the file.
    notes = {key: text for key, text in (header.get(METADATA) or {}).items() if key != "format"}
    return found | ({METADATA: Unread(f"it is text, under {', '.join(notes):.80}", notes)} if notes else {})


def _library(name: str) -> Any:
    try:
        return __import__(name)
    except ImportError as error:
        raise NoNumbers(f"that needs {name}. Install it with: pip install {name}") from error


class _Inert:
    """Is loaded in place of each class or function that a checkpoint names, so that none of those runs."""

    def __init__(self, *_: object) -> None:
        pass

    __setstate__ = __init__


def _check_checkpoint(archive: zipfile.ZipFile) -> None:
    names = {name.partition("/")[2]: name for name in archive.namelist()}
    if "constants.pkl" in names:
        raise NoNumbers("it is a TorchScript program. Save torch.jit.load(path).state_dict() with torch.save")
    if (protocol := archive.open(names["data.pkl"]).read(2)[1]) > 3:
        raise NoNumbers(
            f"torch cannot load pickle protocol {protocol} safely. Save it without pickle_protocol="
        )


def torch_file(stream: IO[bytes]) -> Entries:
    def plain(x: Any) -> list[Any] | None:
        return [x] if isinstance(x, int | float | str | bytes | None | torch.dtype | torch.device) else None

    def entry(x: Any) -> Array | Unread:
        if isinstance(x, _Inert):
            return Unread(f"it is a pickled object, and loading {' or '.join(unsafe):.200} could run code")
        if not isinstance(x, torch.Tensor | int | float | complex):
            return Unread(f"it is a {type(x).__name__}", plain(x))
        if isinstance(x, torch.Tensor) and x.is_sparse:
            torch._validate_sparse_coo_tensor_args(x._indices(), x._values(), x.shape)
        elif isinstance(x, torch.Tensor) and (x.layout != torch.strided or x.is_quantized):
            return Unread("it is a quantised or compressed sparse tensor")
        return attempt(lambda: to_array(x), plain(x))

    torch = _library("torch")
    if torch.__version__ < (2, 6):
        raise UlpscopeError("torch before 2.6 can run code even when it loads only weights. Upgrade torch")
    with _parsing("torch file"):
        _check_checkpoint(zipfile.ZipFile(stream))
        size = _size(stream)
        unsafe = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(stream))
        stream.seek(0)
        try:
            with torch.serialization.safe_globals([(_Inert, name) for name in unsafe]):
                tree = torch.load(stream, map_location="cpu", weights_only=True)
        except Exception as error:
            if not unsafe:
                raise
            raise NoNumbers(f"it holds a pickled {unsafe[0]:.80}, and loading that could run code") from error
        found = named(tree, lambda value: False)
        tensors = [value for value in found.values() if isinstance(value, torch.Tensor)]
        # Expanded and sparse tensors take no room in the file. Tied weights appear a few times.
        if sum(check_shape(x.shape, x.element_size()) for x in tensors) > 4 * size + MAX_UNPACKED:
            raise UlpscopeError(f"its tensors expand to more than {MAX_UNPACKED // 2**30} GiB past its size")
        attached = {
            f"{name}.{key}".lstrip("."): Unread("it is an attribute of a tensor", plain(value))
            for name, x in found.items()
            if isinstance(x, torch.Tensor)
            for key, value in vars(x).items()
        }
        return attached | {name: entry(value) for name, value in found.items()}


def tensor_proto(stream: IO[bytes]) -> Array:
    onnx, data = _library("onnx"), stream.read()
    # Protobuf names no type, so one message can parse as another.
    for what, evidence in (
        ("sequence or optional", lambda: onnx.SequenceProto.FromString(data).tensor_values[0].data_type),
        ("model", lambda: onnx.ModelProto.FromString(data).graph.node[0].op_type),
    ):
        is_other = False
        with suppress(Exception):
            is_other = evidence()
        if is_other:
            raise NoNumbers(f"it is an ONNX {what}, not a tensor. Save each tensor on its own")
    with _parsing("ONNX TensorProto"):
        tensor = onnx.load_tensor_from_string(data)
        if (kind := onnx.TensorProto.DataType.Name(tensor.data_type)) not in _ONNX:
            raise NoNumbers(f"it is no ONNX TensorProto of a supported type (its type reads as {kind})")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise asking_for("its data lies in another file. Read that one as raw, with", "dtype", "shape")
        check_shape(tensor.dims, 1)
        array = np.array(onnx.numpy_helper.to_array(tensor))
    if not is_held_as_bits(narrow := _ONNX[kind]):
        return array
    # Older releases of onnx give these as bits, or widened.
    return array.view(DTYPES[narrow]) if array.itemsize < 4 else array.astype(DTYPES[narrow])


def raw(stream: IO[bytes], dtype: np.dtype | None, shape: Shape, pages: Array | None = None) -> Array:
    if dtype is None:
        raise asking_for("it is binary data of no known format. If it is raw values, give", "dtype", "shape")
    size = _size(stream)
    count = size // dtype.itemsize if shape is None else math.prod(shape)
    needed = sorted({count * dtype.itemsize, -(-count * bits_of(dtype) // 8)})
    if shape is not None and size not in needed:
        takes = " packed, or ".join(f"{n:,}" for n in needed)
        raise UlpscopeError(f"it has {size:,} bytes, but {dtype} of shape {shape} takes {takes}")
    if size % dtype.itemsize:
        raise UlpscopeError(f"its {size:,} bytes are no whole number of {dtype} values")
    return _values(_read_array(stream, np.dtype(np.uint8), size, pages), dtype, count)
