"""A folder for each tiny family, with the model and its projector."""

import pytest

from images.tiny_vision import SIGNS, write_model, write_projector
from llamaaddon import SyncEngine


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    paths = {}
    for family in SIGNS:
        folder = tmp_path_factory.mktemp(family)
        write_projector(folder / "mmproj-F32.gguf", family)
        paths[family] = write_model(folder / "tiny-F32.gguf", family)
    return paths


@pytest.fixture
def qwen(models):
    with SyncEngine(models["qwen2vl"], threads=1, gpu_layers=0) as engine:
        yield engine


@pytest.fixture
def encoded(monkeypatch):
    """The index of each tile that is encoded from now on."""
    from llamaaddon._core.projector import Projector

    pieces, encode = [], Projector.encode
    monkeypatch.setattr(Projector, "encode", lambda *given: pieces.append(given[2]) or encode(*given))
    return pieces
