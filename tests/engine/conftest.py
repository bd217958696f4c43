"""Models for the Engine's tests: a trained one, and tiny random ones for where the words do not matter."""

import pytest
from chains import speaking, write_chain_model
from engines import opened
from models import rwkv_checkpoints, tiny_llama
from safety.tiny_recurrent import write_recurrent_model
from tiny_hybrid import write_hybrid_model
from tiny_phi import write_phi
from tiny_swa import write_swa_model

from llamaaddon.models import convert_model

TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}:{{ message.content }}<end>{% endfor %}<start>ai:"
)


@pytest.fixture(scope="session")
def smol(f16_path):
    with opened(f16_path, context_size=512) as engine:
        yield engine


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    """Token N is the byte N."""
    folder = tmp_path_factory.mktemp("tiny")
    return convert_model(
        tiny_llama.write_folder(folder / "source", {"max_position_embeddings": 4096}),
        folder / "tiny.gguf",
        "f32",
    )


@pytest.fixture
def tiny(tiny_path):
    with opened(tiny_path, context_size=2048, threads=1, kv_type="f32", chat_template=TEMPLATE) as engine:
        yield engine


@pytest.fixture(scope="session")
def swa_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("swa") / "swa.gguf"
    write_swa_model(path)
    return path


@pytest.fixture(scope="session")
def hybrid_path(tmp_path_factory):
    return write_hybrid_model(tmp_path_factory.mktemp("hybrid") / "hybrid.gguf")


@pytest.fixture(scope="session")
def other_hybrid_path(tmp_path_factory):
    return write_hybrid_model(tmp_path_factory.mktemp("hybrid") / "other.gguf", seed=1)


@pytest.fixture(scope="session")
def recurrent_path(tmp_path_factory):
    """Unlike `rwkv_path`, token N is the byte N."""
    return write_recurrent_model(tmp_path_factory.mktemp("recurrent") / "recurrent.gguf")


@pytest.fixture(scope="session")
def phi_path(tmp_path_factory):
    return write_phi(tmp_path_factory.mktemp("phi") / "phi.gguf", short=2048)


@pytest.fixture(params=["tiny_path", "hybrid_path", "swa_path", "rwkv_path"])
def each_path(request):
    """A model with each kind of memory: plain, hybrid, sliding-window and recurrent."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def rwkv_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rwkv")
    checkpoint = rwkv_checkpoints.write_checkpoint(folder / "7.pth", rwkv_checkpoints.random_tensors("7"))
    return convert_model(checkpoint, folder / "7.gguf", "f32")


@pytest.fixture(scope="session")
def chain_path(tmp_path_factory):
    return write_chain_model(tmp_path_factory.mktemp("chain") / "chain.gguf")


@pytest.fixture(scope="session")
def qwen(chain_path):
    with speaking(chain_path, "Qwen-Qwen3-0.6B") as engine:
        yield engine


@pytest.fixture
def small_pool(monkeypatch):
    """Room for one whole context, where four requests may run."""
    monkeypatch.setattr("llamaaddon.engine._planning._LARGEST_POOL", 0)
    monkeypatch.setattr("llamaaddon.engine._cache.cache.BLOCK", 100)
    monkeypatch.setattr("llamaaddon.engine._loop.read_ahead._QUIET", 0)
