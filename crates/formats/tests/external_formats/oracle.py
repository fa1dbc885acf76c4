"""Writes and reads GGUF files with the `gguf` package, for comparison with outcore-formats.

oracle.py write FOLDER        writes the sample files
oracle.py compare IN OUT T    checks that OUT is IN with its matrices as type T
oracle.py same IN OUT         checks that OUT has the tensors of IN
"""

import sys
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

INTEGERS = ["UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64"]
READ = """F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K MXFP4 Q2_0 NVFP4 F8_E4M3
    IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_XS IQ4_NL"""
RNG = np.random.default_rng(1)


def save(path, tensors, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "sample", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    samples = {name: 7 for name in INTEGERS} | {"FLOAT32": 0.5, "FLOAT64": 0.25, "BOOL": True, "STRING": "café"}
    for name, value in samples.items():
        writer.add_key_value(f"one.{name}", value, Kind[name])
        writer.add_key_value(f"two.{name}", [value, type(value)()], Kind.ARRAY, Kind[name])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(kind, rows=64, columns=512):
    values, size = gguf.GGML_QUANT_SIZES[kind]
    return RNG.integers(0, 256, (rows, columns // values * size), np.uint8)


def awkward_values():
    """Ordinary rows at many scales, then zeros, ties, and extremes of both signs."""
    scaled = RNG.standard_normal((64, 256)) * np.logspace(-9, 4, 64)[:, None]
    ties = np.tile(np.r_[127, np.arange(-15, 16) + 0.5], 8)
    rows = [np.zeros(256), -np.zeros(256), ties, np.tile([1, -1], 128), np.tile([-8, 8, 0.5, -0.5], 64)]
    return np.vstack([scaled, *rows]).astype(np.float32)


def write(folder):
    codecs = {"values": (awkward_values(), Type.F32)}
    for kind in (Type[name] for name in READ.split()):
        # Enough to meet every entry of the largest grid about sixteen times.
        blocks = random_blocks(kind, rows=512)
        with np.errstate(all="ignore"):
            codecs[f"decoded.{kind.name}"] = (gguf.dequantize(blocks, kind), Type.F32)
        codecs[f"blocks.{kind.name}"] = (blocks, kind)
    for kind in [Type.F16, Type.BF16, Type.Q8_0, Type.Q5_0, Type.Q4_0]:
        codecs[f"encoded.{kind.name}"] = (gguf.quantize(codecs["values"][0], kind), kind)
    save(folder / "codecs.gguf", codecs)

    shapes = {
        "blk.0.attn_norm.weight": (64,),
        "blk.0.attn_q.weight": (3, 64),
        "blk.0.ffn_down.weight": (5, 40),
        "blk.0.ffn_gate_inp.weight": (2, 32),
        "blk.0.ffn_up_exps.weight": (2, 3, 32),
    }
    small = {name: (RNG.standard_normal(shape, np.float32), Type.F32) for name, shape in shapes.items()}
    save(folder / "small.gguf", small, alignment=128)
    save(folder / "split.gguf", small, split_max_tensors=2)
    save(folder / "big-endian.gguf", {}, endianess=gguf.GGUFEndian.BIG)
    save(folder / "tq2_0.gguf", {"matrix": (random_blocks(Type.TQ2_0), Type.TQ2_0)})
    table = np.array([[0, 255], [-1, 1 << 24], [7, (1 << 24) + 1]], np.int32)
    save(folder / "indices.gguf", {"blk.0.ffn_gate_tid2eid.weight": (table[:2], Type.I32)})
    save(folder / "huge-index.gguf", {"blk.0.ffn_gate_tid2eid.weight": (table, Type.I32)})
    save(folder / "i32.gguf", {"matrix": (table, Type.I32)})
    save(folder / "huge-value.gguf", {"matrix": (np.full((2, 32), 1e6, np.float32), Type.F32)})


def compare(source, written, wanted):
    source, written = gguf.GGUFReader(source), gguf.GGUFReader(written)
    for key, field in source.fields.items():
        if key.startswith(("one.", "two.")):
            assert (written.fields[key].types, written.fields[key].contents()) == (field.types, field.contents()), key
    name = "Q4_K_S" if wanted == Type.Q4_K else wanted.name
    assert written.fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{name}"]
    # No row of this file is a multiple of 256.
    wanted = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}.get(wanted, wanted)
    assert written.fields["tokenizer.ggml.tokens"].contents() == ["a", "é"]
    kept = {"attn_norm": Type.F32, "ffn_gate_inp": Type.F32, "ffn_down": Type.F16}
    for before, after in zip(source.tensors, written.tensors, strict=True):
        kind = kept.get(before.name.split(".")[2], wanted)
        assert (after.name, list(after.shape), after.tensor_type) == (before.name, list(before.shape), kind)
        assert after.data.tobytes() == gguf.quantize(before.data, kind).tobytes(), before.name


def same(*paths):
    one, other = ([(t.name, t.tensor_type, t.data.tolist()) for t in gguf.GGUFReader(path).tensors] for path in paths)
    assert one == other


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write(Path(sys.argv[2]))
    elif sys.argv[1] == "same":
        same(*sys.argv[2:])
    else:
        compare(sys.argv[2], sys.argv[3], Type[sys.argv[4]])
