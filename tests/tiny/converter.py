"""Runs llama.cpp's converters in this process, which spares each run the import of torch."""

import importlib
import json
import logging
import runpy
import sys
from unittest import mock

import torch

TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", None: "auto"}


def with_published_layer_types(load_hparams):
    """The converter knows Qwen4's sparse layers as "full_attention", which transformers renames as it reads them."""

    def load(*arguments, **options):
        config = load_hparams(*arguments, **options)
        if config.get("model_type") == "qwen4_exp":
            text = config["text_config"]
            text["layer_types"] = [kind.replace("indexed_", "full_") for kind in text["layer_types"]]
        return config

    return staticmethod(load)


class Converter:
    def __init__(self, sources):
        self.sources = sources
        # The converter needs the `gguf` package of its own commit.
        sys.path[:0] = [str(sources), str(sources / "gguf-py")]
        logging.basicConfig(level=logging.ERROR)

    def run(self, script, folder, out, *options):
        arguments = [script, folder, "--outfile", out, "--no-lazy", *options]
        with mock.patch.object(sys, "argv", [str(argument) for argument in arguments]):
            runpy.run_path(str(self.sources / script), run_name="__main__")

    def model(self, folder, out, stored_type, pre, *options):
        # It knows a pre-tokenizer by a hash of token ids, so only with a published vocabulary.
        base = importlib.import_module("conversion.base")
        with (
            mock.patch.object(base.TextModel, "get_vocab_base_pre", return_value=pre),
            mock.patch.object(base.ModelBase, "load_hparams", with_published_layer_types(base.ModelBase.load_hparams)),
            # It writes each family's own names into the table of all.
            mock.patch.dict(base.gguf.TensorNameMap.block_mappings_cfg),
        ):
            self.run("convert_hf_to_gguf.py", folder, out, "--outtype", TYPES[stored_type], *options)

    def block(self, folder, out, stored_type, pre, left_out=()):
        """Writes a model's multi-token block alone, without the tensors that are `left_out`."""
        base = importlib.import_module("conversion.base")
        add_tensor = base.gguf.GGUFWriter.add_tensor

        def add_others(writer, name, *arguments, **options):
            if name not in left_out:
                add_tensor(writer, name, *arguments, **options)

        with mock.patch.object(base.gguf.GGUFWriter, "add_tensor", add_others):
            self.model(folder, out, stored_type, pre, "--mtp")
        # The option stays set on the family's class.
        architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
        del base.ModelBase.from_model_architecture(architecture).mtp_only

    def adapter(self, folder, base):
        self.run("convert_lora_to_gguf.py", folder, f"{folder}.gguf", "--outtype", "f32", "--base", base)
