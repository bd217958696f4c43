import asyncio

import pytest
from format_support import write_vocabulary

import llamaaddon


@pytest.fixture(scope="session")
def vocabulary(tmp_path_factory):
    path = write_vocabulary(tmp_path_factory.mktemp("formats") / "vocabulary.gguf")
    loaded = llamaaddon.AddonModel(path, vocabOnly=True)
    asyncio.run(loaded.init())
    yield loaded
    asyncio.run(loaded.dispose())
