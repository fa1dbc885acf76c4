"""Rewrites a GGUF file of DeepSeek in the early form, with one attn_kv_b in each layer: Q8_0 in the second.

early_deepseek.py SOURCE TARGET
"""

import sys

import gguf
import numpy as np

Q8_0 = gguf.GGMLQuantizationType.Q8_0
PREFIX = "deepseek2.attention."


def main():
    reader, writer = gguf.GGUFReader(sys.argv[1]), gguf.GGUFWriter(sys.argv[2], "deepseek2")
    fields = {key: field for key, field in reader.fields.items() if key.startswith("deepseek2.")}
    fields |= {PREFIX + key: fields.pop(f"{PREFIX}{key}_mla") for key in ["key_length", "value_length"]}
    fields[PREFIX + "head_count_kv"] = fields[PREFIX + "head_count"]
    for key, field in fields.items():
        writer.add_key_value(key, field.contents(), field.types[0])
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    for name, data in tensors.items():
        if "attn_k_b" in name:
            both = np.concatenate([data.transpose(0, 2, 1), tensors[name.replace("_k_b", "_v_b")]], axis=1)
            both = both.reshape(-1, both.shape[-1])
            kind = Q8_0 if name.startswith("blk.1.") else gguf.GGMLQuantizationType.F32
            writer.add_tensor(name.replace("_k_b", "_kv_b"), gguf.quantize(both, kind), raw_dtype=kind)
        elif "attn_v_b" not in name:
            writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    main()
