"""Runs llama.cpp's converters in this process, which spares each run the import of torch."""

import importlib
import logging
import runpy
import sys
from unittest import mock

import torch

TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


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

    def model(self, folder, out, stored_type, pre):
        # It knows a pre-tokenizer by a hash of token ids, so only with a published vocabulary.
        text_model = importlib.import_module("conversion.base").TextModel
        with mock.patch.object(text_model, "get_vocab_base_pre", return_value=pre):
            self.run("convert_hf_to_gguf.py", folder, out, "--outtype", TYPES[stored_type])

    def adapter(self, folder, base):
        self.run("convert_lora_to_gguf.py", folder, f"{folder}.gguf", "--outtype", "f32", "--base", base)
