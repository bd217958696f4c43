"""What `lora=` takes."""

import pytest
from lora_files import write_lora

from llamaaddon import SyncEngine


def test_an_activated_lora_is_refused_by_name(tiny_path, tmp_path):
    adapter = write_lora(tmp_path / "a.gguf", tiny_path, invocation=list(b"go"))
    with SyncEngine(tiny_path) as llm:
        for prompt in "stay", "stay, then go":
            with pytest.raises(ValueError, match=r"a\.gguf is an activated LoRA"):
                llm.complete(prompt, lora=adapter, max_tokens=1)


def test_a_missing_adapter_is_called_one(tiny_path):
    with SyncEngine(tiny_path) as llm, pytest.raises(FileNotFoundError, match="there is no adapter at nope"):
        llm.complete("a", lora="nope")
