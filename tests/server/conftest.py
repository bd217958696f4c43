"""The shared servers: one with a real model of each kind, one that is easy to fill, and one that reasons."""

import logging

import openai
import pytest
from engine.chains import write_chain_model
from images.tiny_vision import write_model, write_projector

import llamaaddon
from server.serving import EMBEDDER, KEY, RERANKER, Dictated, client_of, in_a_thread


@pytest.fixture(scope="package")
def engines(q8_path):
    return {
        "chat": llamaaddon.Engine(q8_path, context_size=1024),
        "org/embedder": llamaaddon.Engine(EMBEDDER),
        "reranker": llamaaddon.Engine(RERANKER),
    }


@pytest.fixture(scope="package")
def server(engines):
    options = {"allowed_hosts": ["Models.Example"], "allowed_origins": ["https://page.example:443/"]}
    with in_a_thread(llamaaddon.server.create_app(engines, api_key=KEY, **options)) as address:
        yield address


@pytest.fixture(scope="package")
def client(server):
    with client_of(server) as made:
        yield made


@pytest.fixture
async def async_client(server):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    options = {"base_url": f"{server.url}/v1", "api_key": KEY, "max_retries": 0, "http_client": http}
    async with openai.AsyncOpenAI(**options) as made:
        yield made


@pytest.fixture(scope="package")
def small_engine(long_path):
    """It takes minutes to fill its context."""
    template = "{% for message in messages %}{{ message.content }}{% endfor %}{{ ending }}"
    template += "{% if complaint %}{{ raise_exception(complaint) }}{% endif %}"
    options = {"sequences": 2, "max_waiting": 2, "threads": 1, "chat_template": template}
    return llamaaddon.Engine(long_path, context_size=1 << 16, **options)


@pytest.fixture(scope="package")
def small(small_engine):
    """With the command's parser and event loop. The others run on uvloop, as a user's application may."""
    limits = {"max_body_size": 100_000, "max_requests": 20, "client_timeout": 600}
    app = llamaaddon.server.create_app({'tiny "one"': small_engine}, allow_grammars=True, **limits)
    with in_a_thread(app, http="h11", loop="asyncio") as address:
        yield address


@pytest.fixture(scope="package")
def impatient(small, small_engine):
    """As `small`, whose Engine it shares, for the clients that are meant to run out of time."""
    app = llamaaddon.server.create_app({"tiny": small_engine}, max_body_size=100_000, client_timeout=1)
    with in_a_thread(app, http="h11", loop="asyncio") as address:
        yield address


@pytest.fixture(scope="package")
def _chained(tmp_path_factory):
    engine = Dictated(write_chain_model(tmp_path_factory.mktemp("chain") / "a.gguf"), threads=1)
    with in_a_thread(llamaaddon.server.create_app({"chat": engine})) as address:
        yield address, engine


@pytest.fixture
def chained(_chained):
    """A server of a model in Qwen3's format, which thinks "abc", says "XYZ", and calls a tool if it may."""
    return _chained[0]


@pytest.fixture
def dictated(_chained):
    """Its Engine, which can be told what to write instead."""
    yield _chained[1]
    _chained[1].script.clear()


@pytest.fixture
def thinker(chained):
    with client_of(chained) as made:
        yield made


@pytest.fixture(scope="package")
def sighted_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sighted")
    write_projector(folder / "mmproj-F32.gguf", "qwen2vl")
    return write_model(folder / "tiny-F32.gguf", "qwen2vl")


@pytest.fixture(scope="package")
def sighted():
    """A server of a trained model that reads a word in a picture."""
    engine = llamaaddon.Engine("hf:HuggingFaceTB/SmolVLM-256M-Instruct", image_tokens=64)
    with in_a_thread(llamaaddon.server.create_app({"chat": engine})) as address:
        yield address


@pytest.fixture(autouse=True)
def _nothing_is_logged_as_an_error(caplog):
    yield
    records = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert [record.getMessage() for record in records if record.exc_info] == []
