"""Random RWKV checkpoints, each converted and loaded once."""

import functools

import pytest
from models.rwkv_checkpoints import VARIANTS, random_tensors, write_checkpoint

from llamaaddon.models import convert_model
from llamaaddon.rwkv import PIPELINE, RWKV


@pytest.fixture(scope="session")
def rwkv_file(tmp_path_factory):
    """Gives the F32 conversion of a version or variant. `checkpoint-VERSION.pth` lies beside it."""
    folder = tmp_path_factory.mktemp("rwkv-interface")

    @functools.cache
    def rwkv_file(version):
        tensors = random_tensors(**VARIANTS.get(version, {"version": version}))
        checkpoint = write_checkpoint(folder / f"checkpoint-{version}.pth", tensors)
        return convert_model(checkpoint, folder / f"converted-{version}.gguf", "f32")

    return rwkv_file


@pytest.fixture(scope="session")
def rwkv_model(rwkv_file):
    return functools.cache(lambda version: RWKV(rwkv_file(version), "cpu fp32", threads=1))


@pytest.fixture
def seven(rwkv_model):
    return rwkv_model("7")


@pytest.fixture
def pipeline(seven):
    return PIPELINE(seven, "rwkv_vocab_v20230424")
