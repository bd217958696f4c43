"""An option of llama-cpp-python gets an error that helps."""

import pytest

import llamaaddon


@pytest.mark.parametrize("kind", [llamaaddon.Engine, llamaaddon.SyncEngine])
@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("n_ctx", "use context_size"),
        ("n_gpu_layers", "use gpu_layers"),
        ("n_batch", "llamaaddon has no such option"),
        ("seed", "give it to each request"),
        ("contxt_size", "did you mean 'context_size'"),
    ],
)
def test_an_engine_names_its_own_option(kind, name, hint):
    with pytest.raises(TypeError, match=f"^unknown option '{name}'; {hint}"):
        kind(**{name: 1})


def test_no_error_names_a_private_class():
    with pytest.raises(TypeError, match=r"^SyncEngine\(\): too many positional"):
        llamaaddon.SyncEngine("model.gguf", 512)


def test_a_request_names_its_own_option(tiny_path):
    hints = {"typical_p": "no such option", "echo": "no such option", "n_ctx": "an Engine, use context_size"}
    with llamaaddon.SyncEngine(tiny_path, chat_template="{{ messages[0].content }}") as engine:
        for method in (engine.complete, engine.chat, engine.run):
            for name, hint in hints.items():
                with pytest.raises(TypeError, match=f"^unknown option '{name}'; .*{hint}"):
                    method("a", **{name: 1})
            with pytest.raises(ValueError, match="for no limit, leave it out"):
                method("a", max_tokens=-1)
