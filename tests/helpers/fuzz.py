"""Feeds each parser damaged files: python tests/helpers/fuzz.py [PARSER ...] [--seconds 600] [--seed 1].

A parser may only give a sound result, or one line in an UlpscopeError, and must be quick about it.
"""

import argparse
import faulthandler
import functools
import gzip
import io
import itertools
import json
import random
import resource
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np

import ulpscope as us
from ulpscope._common.text import Source
from ulpscope._experiments import paddleapitest
from ulpscope._experiments.paddleapitest.shrinking import shrink

X = np.array([[1.5, -2 / 3, np.nan], [1e-7, np.inf, 12345.678]])
ARRAYS = [X, X.astype("f4").T, X.astype(">f2"), np.arange(5), X > 0, X[0, :2] * 1j, np.zeros((0, 2)), X[0, 0]]
PIECES = [
    *(bytes([byte]) for byte in b"\0\xff\x7f\x80[](){},;:.\"'\\\n\r\t -+eEjx019#|="),
    *(
        b"nan",
        b"-inf",
        b"1e999",
        b"1e-9999",
        b"9" * 30,
        b"9" * 5000,
        b"0x1p-2000",
        b"...",
        b"null",
        b"True",
        b"None",
    ),
    *(
        b"[" * 40,
        b"(" * 40,
        b" " * 3000,
        b"\xff" * 8,
        b"\xff\xff\xff\x7f",
        b"\xef\xbb\xbf",
        b"\x1b[31m",
        "٣²∞−".encode(),
    ),
    *(
        b"dtype=",
        b"shape=(",
        b"bfloat16",
        b"complex64",
        b"uint8",
        b"bool",
        b"Tensor(",
        b"list[",
        b"E   ",
        b"12: ",
    ),
]


def written(write, *arguments, **keywords):
    write(stream := io.BytesIO(), *arguments, **keywords)
    return stream.getvalue()


def torch_files():
    import torch

    x = torch.tensor(X)
    trees = [x.bfloat16(), {"a": x.t(), "b": [torch.nn.Parameter(x[0]), 3]}, x.nan_to_num().to_sparse()]
    return [written(functools.partial(torch.save, tree)) for tree in trees]


def safetensors_files():
    from safetensors.numpy import save

    return [save({"a": X, "b": np.arange(3)}, {"by": "me"}), save({"w": X.astype(ml_dtypes.bfloat16)})]


def protos():
    import onnx

    tensors = [onnx.numpy_helper.from_array(x) for x in (X, X > 0, X.astype(ml_dtypes.bfloat16))]
    tensors += [onnx.helper.make_tensor("t", kind, [1, 2], [1, 2]) for kind in (1, 7, 10, 14, 17)]
    return [tensor.SerializeToString() for tensor in tensors]


def tables():
    plain = "\n".join(",".join(map(str, row)) for row in X.tolist())
    texts = [
        plain,
        "Run 3\n\na;b;c\n" + plain.replace(",", ";").replace(".", ","),
        ",a\n0,1.5\n1,2\n",
        "1,2\n3,4",
    ]
    texts += ["# x\n0x1p-3 1.#INF\n1D+00 (1+2j)", '"a"\t"b"\r\n"1"\t"-7"', "sep=|\n1|2|\n"]
    return [text.encode() for text in texts] + [
        plain.encode("utf-16"),
        gzip.compress(plain.encode(), mtime=0),
    ]


def prints():
    texts = [
        *map(repr, ARRAYS),
        str(X),
        "E   x: tensor([[0.1235, -1.0000e+04]], device='cuda:0', dtype=torch.float16)",
    ]
    texts += ["Tensor(shape=[2], dtype=bfloat16, place=Place(cpu), stop_gradient=True,\n [1.50000000, nan.])"]
    return [text.encode() for text in texts]


def documents():
    values = [X.tolist(), {"a": {"b": [1, 2**63], "c": 0.1}, "d": "text", "e": [{"f": ["nan", "1"]}]}]
    return [
        json.dumps(each).encode()
        for each in (*values, {"dtype": "float16", "shape": [1, 2], "data": [1, 2.5]})
    ]


def logs():
    import torch

    texts = []
    for check in (np.testing.assert_allclose, np.testing.assert_array_equal, torch.testing.assert_close):
        for pair in ((np.float32([1, 2]), np.float32([1, 2.5])), (X, X[::-1].copy()), (1.0, 2.0)):
            try:
                check(*pair)
            except AssertionError as error:
                texts.append(f"AssertionError: {error}\n")
    texts += ["___ test_a ___\n" + "".join(f"12: E   {line}\n" for line in texts[0].split("\n"))]
    texts += [f'[accuracy error] backward paddle.exp(Tensor([2],"float16"), )\n{texts[0]}']
    texts += [
        "AssertionError: 0.5 not less than or equal to 0.005 : Operator exp error, Gradient Check On "
        "Place(cpu) "
        "variable X (shape: (2,), dtype: float32) max gradient diff 5.0e-01 over limit 5.0e-03, the first "
        "error "
        "element is 0, expected 1.0e+00, but got 5.0e-01.\n"
    ]
    return [text.encode() for text in texts]


def load(path, rng):
    options = (
        {"dtype": rng.choice(["bfloat16", "float32", "int8", "complex64"])} if rng.random() < 0.3 else {}
    )
    found = us.load(path, **options)
    if not isinstance(found, dict | np.ndarray):
        return found
    result = us.compare(found, found)
    assert result.ok and result.max_ulp == 0
    return result


def case_lists():
    lines = [
        'paddle.add(Tensor([2, 3],"float32",place=Place(gpu:0)), y=Tensor(paddle.Size([3]), "float32"), )',
        'paddle.einsum("ij,j->i", Tensor([4, 5],"float64"), Tensor([5],"float64"), name=None, )',
        "paddle.nn.functional.conv2d(Tensor([9, 2, 50, 50],'float16'), Tensor([3, 2, 3, 3],'float16'), )",
        'paddle.Tensor.sum(Tensor([7, 0, 99999],"int32"), axis=tuple(0,-1,), dtype=Dtype(int64), )',
        "paddle.f(slice(None,-1,2), Ellipsis, complex(1.5,nan), -math.inf, type(numpy.int8), list[1,2,])",
        'paddle.f(VarType(bool), "a\\"b", "", keepdim=True)',
    ]
    return [line.encode() for line in (*lines, "# all\n" + "\r\n".join(lines))]


def plan_cases(path, _):
    """All that comes before a framework is called."""
    rows = []
    for line, text in paddleapitest.case_lines(Source.of(path)):
        try:
            shrink(paddleapitest.parse(text), False)
            rows.append(paddleapitest.ApiCase(line, text, "ran"))
        except us.UlpscopeError as error:
            rows.append(paddleapitest.ApiCase(line, text, "skipped", str(error)))
    return us.Cases(tuple(rows))


# The file's name, its sound samples, and the reader.
PARSERS = {
    "npy": ("x.npy", lambda: [written(np.save, x) for x in ARRAYS], load),
    "npz": ("x.npz", lambda: [written(save, *ARRAYS[:3]) for save in (np.savez, np.savez_compressed)], load),
    "safetensors": ("x.safetensors", safetensors_files, load),
    "torch": ("x.pt", torch_files, load),
    "onnx": ("x.pb", protos, load),
    "raw": ("x", lambda: [X.tobytes(), X.astype("f2").tobytes(), written(np.save, X), *tables()[:2]], load),
    "json": ("x.json", documents, load),
    "table": ("x.csv", tables, load),
    "printed": ("x.txt", prints, load),
    "log": ("x.log", logs, lambda path, _: us.triage(path)),
    "cases": ("x.txt", case_lists, plan_cases),
}


def damaged(data, samples, rng):
    if data.startswith(b"PK\3\4") and rng.random() < 0.7:
        # With fresh checksums, the damage gets past the archive.
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(stream := io.BytesIO(), "w") as new:
            hit = rng.choice([old.namelist()[0], rng.choice(old.namelist())])
            for name in old.namelist():
                new.writestr(name, damaged(old.read(name), [b"x"], rng) if name == hit else old.read(name))
        return stream.getvalue()
    for _ in range(rng.choice([1, 1, 2, 3, 8])):
        at, other = rng.randrange(len(data) + 1), rng.choice(samples)
        start = rng.randrange(len(other) + 1)
        piece = rng.choice(
            [b"", rng.randbytes(1), rng.choice(PIECES), other[start : start + rng.randrange(60)]]
        )
        data = (
            data[:at]
            + piece
            + data[at + rng.choice([0, len(piece), len(piece), 1, 4, 10**6 * (rng.random() < 0.3)]) :]
        )
    return data


def attempts(parser, seed, folder):
    """Yields whether each damaged file was read. The one that breaks a rule stays in the folder."""
    name, make, read = PARSERS[parser]
    samples, rng, path = make(), random.Random(seed), Path(folder, name)
    while True:
        path.write_bytes(damaged(rng.choice(samples), samples, rng))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.simplefilter("ignore", us.UlpscopeWarning)
            try:
                result = read(path, rng)
                json.dumps(result.to_dict(), allow_nan=False)
                assert us.report(result).encode() and "\x1b" not in str(result)
            except us.UlpscopeError as error:
                result = None
                assert str(error).isprintable() and str(path) in str(error), error
        yield result is not None


if __name__ == "__main__":
    faulthandler.enable()
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parsers", nargs="*", default=PARSERS)
    options.add_argument("--seconds", type=float, default=600, help="of CPU time for each parser")
    options.add_argument("--seed", type=int, default=1)
    given = options.parse_args()
    for parser in given.parsers:
        print(f"{parser}: the last file is in {(folder := tempfile.mkdtemp())}", flush=True)
        runs, slowest = attempts(parser, given.seed, folder), 0
        read, end = next(runs), time.process_time() + given.seconds
        for tried in itertools.count(2):  # noqa: B007
            start = time.process_time()
            read += next(runs)
            slowest = max(slowest, time.process_time() - start)
            if start > end:
                break
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(
            f"{parser}: {tried:,} files, {read:,} read, slowest {slowest:.2f} s, peak {peak} MB", flush=True
        )
