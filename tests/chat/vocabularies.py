"""The pinned llama.cpp's templates, and tokenizers without weights to try them on."""

import asyncio
import contextlib
import functools
import json
from datetime import datetime

import gguf
import jinja2.ext
import jinja2.sandbox
from pinned_source import pinned_source

from llamaaddon import AddonModel
from llamaaddon._chat import Changes, ChatTemplate, Conversation


def source_of(name):
    return (pinned_source() / f"models/templates/{name}.jinja").read_text("utf-8")


def loaded(path):
    model = AddonModel(path, vocabOnly=True)
    asyncio.run(model.init())
    return model


def pinned_vocabulary(name):
    return loaded(pinned_source() / f"models/ggml-vocab-{name}.gguf")


def byte_vocabulary(path, controls, user_defined=(), templates=None):
    """Token N is the byte N. The controls follow, with BOS and EOS first, and then the user-defined."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*map(gguf.vocab.bytes_to_unicode().get, range(256)), *controls, *user_defined])
    writer.add_token_types([1] * 256 + [3] * len(controls) + [4] * len(user_defined))
    writer.add_token_merges(["no merge"])
    writer.add_bos_token_id(256)
    writer.add_eos_token_id(257)
    if templates:
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return loaded(path)


@contextlib.contextmanager
def renderer(model, source):
    """Gives a function from the arguments of a conversation to its prompt."""
    with contextlib.closing(ChatTemplate(model, source)) as template:

        def render(messages, variables=None, tools=None, appended=(), **options):
            changes = Changes({"tools": tools} if tools else {}, appended=appended)
            return template.render(Conversation(messages, variables, **options), changes)

        render.template = template
        yield render


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


@functools.cache
def reference(source):
    """Plain Jinja, with the settings that transformers documents."""

    def refuse(message):
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False} | how)
    given = {
        "raise_exception": refuse,
        "strftime_now": datetime.now().strftime,
        "add_generation_prompt": True,
    }
    environment.globals |= given | {"bos_token": "<s>", "eos_token": "</s>", "tools": None, "documents": None}
    for tag, block in ("endgeneration", "endif"), ("generation", "if true"):
        for before in "{% ", "{%- ":
            source = source.replace(f"{before}{tag} ", f"{before}{block} ")
    return environment.from_string(source).render
