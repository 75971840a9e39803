"""A mesh as people really save it gives the same artifact as a clean file, or a clear message."""

import io
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hdcc.compiler import compile_mesh, read_mesh
from hdcc.runtime import HdccError
from safetensors.numpy import save_file

_rng = np.random.default_rng(0)
SHAPES = {"E": (5, 12), "c": (5,), "C": (7, 31), "D": (12, 7), "b": (12,)}
WEIGHTS = {key: (_rng.integers(-99, 99, s) / 256).astype(np.float32) for key, s in SHAPES.items()}
CLEAN = {**WEIGHTS, "s": 4.0, "features": "causal", "model": "a/b", "blocks": [2, 3]}


def each(change):
    return {key: change(weight) for key, weight in WEIGHTS.items()}


def as_bytes(text):
    return np.frombuffer(text.encode(), np.uint8)


@pytest.fixture
def saved(tmp_path):
    def save(changes=(), writer=np.savez):
        arrays = {k: v for k, v in (CLEAN | dict(changes)).items() if v is not None}
        writer(tmp_path / "mesh.npz", **arrays)
        return tmp_path / "mesh.npz"

    return save


@pytest.fixture
def clean(saved):
    return compile_mesh(saved()).data


VARIANTS = {
    "float16": each(lambda w: w.astype(np.float16)),
    "float64": each(lambda w: w.astype(np.float64)),
    "bfloat16": each(lambda w: w.astype(ml_dtypes.bfloat16).view("V2")),
    "big-endian": each(lambda w: w.astype(">f4")),
    "Fortran order": each(np.asfortranarray),
    "columns and rows": {"c": WEIGHTS["c"][:, None], "b": WEIGHTS["b"][None]},
    "an integer s": {"s": 4},
    "s in an array": {"s": np.array([[4]], np.float16)},
    "features as bytes": {"features": b"causal"},
    "features in capitals": {"features": ["Causal "]},
    "strings as uint8": {"features": as_bytes("CAUSAL"), "model": as_bytes("a/b")},
    "blocks as floats": {"blocks": [2.0, 3.0]},
    "blocks as text": {"blocks": "2-3"},
    "a zero A": {"A": np.zeros((5, 31))},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_same_bytes(clean, saved, variant):
    assert compile_mesh(saved(VARIANTS[variant])).data == clean


def test_other_containers_give_the_same_bytes(clean, saved, tmp_path):
    assert compile_mesh(saved(writer=np.savez_compressed)).data == clean
    read_mesh(saved()).save(tmp_path / "again.npz")
    assert compile_mesh(tmp_path / "again.npz").data == clean
    tensors = each(lambda w: w.astype(ml_dtypes.bfloat16)) | {"s": np.array([4])}
    tensors |= {"blocks": np.array([2, 3]), "model": as_bytes("a/b")}
    save_file(tensors, tmp_path / "m.safetensors", {"features": "causal", "format": "pt"})
    assert compile_mesh(tmp_path / "m.safetensors").data == clean


def test_mlx_writes_and_reads_meshes(clean, tmp_path):
    mx = pytest.importorskip("mlx.core")
    arrays = each(lambda w: mx.array(w).astype(mx.bfloat16))
    arrays |= {"s": mx.array(4), "blocks": mx.array([2, 3])}
    arrays |= {key: mx.array(as_bytes(CLEAN[key])) for key in ("features", "model")}
    mx.savez(str(tmp_path / "mlx.npz"), **arrays)
    assert compile_mesh(tmp_path / "mlx.npz").data == clean
    read_mesh(tmp_path / "mlx.npz").save(tmp_path / "ours.npz")
    assert mx.load(str(tmp_path / "ours.npz")).keys() == CLEAN.keys()


def test_options_supply_rename_and_ignore(clean, saved):
    path = saved({"s": None, "features": None, "b": None, "bias": WEIGHTS["b"], "notes": {}})
    options = {"scale": 4, "features": "causal", "keys": {"b": "bias"}, "ignore": ["notes"]}
    assert compile_mesh(path, **options).data == clean


def poisoned(value):
    weight = WEIGHTS["D"].copy()
    weight[3, 2] = value
    return {"D": weight}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"D": None}, "D is missing.*--key D="),
        ({"E": None, "s": None}, "(?s)--scale.*E is missing"),
        ({"s": None, "features": None, "D": None}, "(?s)--features.*--scale.*D is missing"),
        ({"b": None, "bias": WEIGHTS["b"]}, "unknown key bias.*--key b=bias.*--ignore bias"),
        ({"E": WEIGHTS["E"].T}, "E is 12 x 5; expected 5 x 12: transpose it"),
        ({"C": WEIGHTS["C"].T}, "C is 31 x 7; expected 7 x 31: transpose it"),
        ({"D": WEIGHTS["D"].T}, "D is 7 x 12; expected 12 x 7: transpose it"),
        ({"features": "linear"}, "C is 7 x 31; expected 7 x 6, for linear"),
        ({"b": np.zeros(11)}, "b is 11; expected 12"),
        ({"c": np.zeros((5, 2))}, "c is 5 x 2; expected a vector"),
        (poisoned(np.nan), r"D holds nan at \[3, 2\]"),
        (poisoned(-np.inf), r"D holds -inf at \[3, 2\]"),
        (poisoned(1e30), r"D holds 1\.0\d*e\+30 at \[3, 2\]"),
        ({"s": 3}, "s is 3.0; expected a power of two"),
        ({"s": 0}, "s is 0.0; expected a power of two"),
        ({"s": -4}, "s is -4.0; expected a power of two"),
        ({"features": "casual"}, "features is 'casual'; expected one of.*causal"),
        ({"blocks": [3, 2]}, "blocks must be two integers"),
        ({"E": WEIGHTS["E"] + 0j}, "E holds complex64"),
        ({"E": {"weight": 1}}, "E is a pickled Python object"),
        ({"precision": '{"weight_bits": 4}'}, "precision is malformed"),
        ({"provenance": '{"loss": NaN}'}, "provenance"),
    ],
)
def test_mistakes_are_named(saved, changes, message):
    with pytest.raises(HdccError, match=message):
        compile_mesh(saved(changes))


def test_subnormal_weights_count_as_zero(saved):
    tiny, zero = (compile_mesh(saved(poisoned(value))) for value in (1e-44, 0))
    assert tiny.report["known_answer"] == zero.report["known_answer"]


def test_oversized_members_are_refused_before_they_are_read(saved):
    path, header = saved({"E": None}), io.BytesIO()
    shape = {"descr": "<f4", "fortran_order": False, "shape": (1 << 20, 1 << 20)}
    np.lib.format.write_array_header_1_0(header, shape)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("E.npy", header.getvalue())
    with pytest.raises(HdccError, match="E claims the shape"):
        read_mesh(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("A.npy", b"")
        archive.getinfo("A.npy").file_size = 1 << 31
    with pytest.raises(HdccError, match="A unpacks to 2,147,483,648 bytes"):
        read_mesh(path)


def test_a_damaged_file_is_read_whole_or_refused(saved):
    path = saved(writer=np.savez_compressed)
    whole, digest = path.read_bytes(), read_mesh(path).digest()
    for at in range(0, len(whole), 7):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                assert read_mesh(path).digest() == digest
            except HdccError as error:
                assert "mesh.npz" in str(error)
