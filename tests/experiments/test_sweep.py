import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import ulpscope as us
from ulpscope._operators.distributions import parse_shapes


def small(**options):
    return us.sweep("sum", **{"sides": ["numpy", "exact"], "shapes": [(30,)], "draws": 4, **options})


def test_one_row_per_case_and_side(capsys):
    axes = {"dtypes": ["float32", "complex128"], "distributions": ["normal", "wide"], "scales": [1, 1e3]}
    frame = small(shapes="3, 2x4", seed=[1, 2], draws=2, progress=True, **axes).frame
    assert len(frame) == 2**7
    assert not frame.duplicated(["side", "shape", "dtype", "distribution", "scale", "seed", "draw"]).any()
    assert frame.query("side == 'exact'")["max_ulp"].max() <= 0.5 * 2**0.5
    assert "64/64" in capsys.readouterr().err


def test_a_row_depends_only_on_its_own_case():
    alone, among = small().frame, small(shapes=[(7,), (30,)], draws=6).frame
    pd.testing.assert_frame_equal(alone, among.query("shape == '30' and draw < 4").reset_index(drop=True))
    assert not small(seed=1).frame["norm"].equals(alone["norm"])


def test_a_row_gives_back_its_inputs():
    sweep = small()
    assert (
        us.diagnose("numpy", "exact", sweep.inputs(2), op="sum").actual.max_ulp == sweep.frame["max_ulp"][2]
    )


def test_executors_give_the_same_rows():
    with (
        ThreadPoolExecutor(2) as threads,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes,
    ):
        for executor in (threads, processes):
            pd.testing.assert_frame_equal(small(executor=executor).frame, small().frame)


def test_failures_are_rows():
    sweep = small(sides=["torch", lambda x: 1 / 0, lambda x: x.sum()], dtypes="float8_e5m2", draws=1)
    assert sweep.frame["status"].tolist() == ["unsupported", "raised", "ok"]
    assert sweep.frame["side"].tolist() == ["torch", "lambda 1", "lambda 2"]
    assert "1 unsupported" in str(sweep)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "int64"])
def test_integer_draws_stay_in_range(dtype):
    sweep = small(sides="numpy", dtypes=dtype, distributions="normal", scales=1e30)
    assert set(sweep.frame["grade"]) == {"sound"}


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64"])
@pytest.mark.parametrize("distribution", ["uniform", "symmetric", "normal"])
def test_integer_draws_span_their_range_and_do_not_saturate(dtype, distribution):
    sweep = us.sweep("max", "numpy", [(200,)], dtype, distributions=distribution, scales=1e30, draws=1)
    (x,) = sweep.inputs(0)
    assert x.max() > np.iinfo(dtype).max / 2 and np.unique(x, return_counts=True)[1].max() < 12
    del sweep.plan["integers"]
    limits = np.iinfo(dtype)  # such a sweep was measured on clipped draws
    assert ((sweep.inputs(0)[0] > limits.max * 0.99) | (sweep.inputs(0)[0] == limits.min)).all()


@pytest.mark.parametrize("name", ["s.parquet", "a folder/é"])
def test_saved_and_loaded_whole(tmp_path, name):
    sweep = small(out=tmp_path / name, axis=(0,))
    loaded = us.load(tmp_path / name)
    pd.testing.assert_frame_equal(loaded.frame, sweep.frame)
    assert loaded.to_dict() == sweep.to_dict()
    assert loaded.versions["numpy"] == np.__version__
    assert loaded.machine["architecture"]
    assert np.array_equal(loaded.inputs(0)[0], sweep.inputs(0)[0])


def test_nothing_is_overwritten_unasked(tmp_path):
    path, calls = tmp_path / "s.parquet", []
    path.write_text("mine")
    with pytest.raises(us.UlpscopeError, match="exists already"):
        small(sides=[calls.append], out=path)
    assert (path.read_text(), calls) == ("mine", [])
    small().save(path, overwrite=True)
    assert len(us.load(path).frame) == 8
    assert list(tmp_path.iterdir()) == [path]


def test_format_version_1_opens():
    sweep = us.load(Path(__file__).parents[1] / "stored" / "sweep_v1.parquet")
    assert sweep.plan["op"] == "matrix_exp"
    assert sweep.frame["side"].tolist() == ["torch", "scipy"] * 3
    # The seeds must go on giving the inputs that were measured.
    assert np.abs(sweep.inputs(0)[0]).sum(0).max() == sweep.frame["norm"][0]


def with_header(path, **changes):
    table = pq.read_table(path)
    header = json.loads(table.schema.metadata[b"ulpscope"]) | changes
    pq.write_table(table.replace_schema_metadata({"ulpscope": json.dumps(header)}), path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "No such file"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_text("a,b\n1,2\n"), "not a Parquet file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "truncated or damaged"),
        (lambda path: pd.DataFrame({"a": [1]}).to_parquet(path), "lacks ulpscope's metadata"),
        (lambda path: with_header(path, format_version=99), "upgrade"),
        (lambda path: with_header(path, plan=None), "lacks the plan"),
        (
            lambda path: pq.write_table(pq.read_table(path).drop_columns("score"), path),
            "lacks the columns score",
        ),
    ],
)
def test_bad_files_name_their_cause(tmp_path, damage, cause):
    small(out=tmp_path / "s.parquet")
    damage(tmp_path / "s.parquet")
    with pytest.raises(us.UlpscopeError, match=f"s.parquet: .*{cause}"):
        us.load(tmp_path / "s.parquet")


@pytest.mark.parametrize("text", ["5x5, 2x3x4, ()", "(5, 5), (2,3,4,), ()", "[5 5]; 2 × 3 X 4 []"])
def test_shapes_as_people_type_them(text):
    assert parse_shapes(text) == [(5, 5), (2, 3, 4), ()]


@pytest.mark.parametrize(
    "options",
    [
        *({"shapes": text} for text in ("", "5x", "(5, 5", "-3", "2.5", "abc", "999999999x999999999")),
        {"shapes": [5, 5]},
        {"draws": 0},
        {"draws": 10**9},
        {"seed": -1},
        {"scales": [0]},
        {"distributions": "gauss"},
        {"dtypes": []},
        {"sides": [np.ones(3)]},
    ],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(us.UlpscopeError):
        small(**options)


def test_the_summary_names_a_narrower_result():
    sweep = us.sweep(
        np.exp, [lambda x: np.exp(x).astype("f2")], inputs=np.linspace(0, 1, 8, dtype="f4"), draws=2
    )
    assert "returns float16 for float32 inputs" in str(sweep)
