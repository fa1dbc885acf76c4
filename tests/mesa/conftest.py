from dataclasses import replace

import pytest
import synth_model

SHAPES = {**synth_model.SHAPES, "dense-36g": replace(synth_model.SHAPES["dense-32b"], weight_type="Q8_0")}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Files with the headers of real models, by name. Their weights are holes, which take no room."""
    folder = tmp_path_factory.mktemp("models")
    for name, shape in SHAPES.items():
        with (folder / f"{name}.gguf").open("wb") as file:
            file.write(synth_model.header(shape))
            file.truncate(file.tell() + sum(map(synth_model.byte_size, synth_model.tensors(shape))))
    return {name: folder / f"{name}.gguf" for name in SHAPES}
