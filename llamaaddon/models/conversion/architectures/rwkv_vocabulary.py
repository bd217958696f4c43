"""The World vocabulary, from the data file of the `rwkv` package."""

import ast
import importlib.util
from pathlib import Path

from gguf import GGUFWriter, TokenType

from llamaaddon._host import extras

WORLD_SIZE = 65536

_VOCABULARY_FILE = "rwkv_vocab_v20230424.txt"
_BLANK_LINE = 261

# The World models' dialogue format. A blank line ends a turn, so a message must not contain one.
_CHAT_TEMPLATE = (
    "{# rwkv-world #}{% for message in messages %}"
    "{{ message['role'] | capitalize }}: "
    "{{ message['content'].replace('\\r\\n', '\\n').strip().split('\\n') | select | join('\\n') }}"
    "{{ '\\n\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def add_world_vocabulary(writer: GGUFWriter) -> None:
    # llama.cpp matches reserved names in plain text too. No UTF-8 has the byte 0xFF, so these never match.
    tokens = [f"\\xff<reserved {index}>" for index in range(WORLD_SIZE)]
    kinds = [TokenType.CONTROL] + [TokenType.UNUSED] * (WORLD_SIZE - 1)
    escapes = {byte: f"\\x{byte:02x}" for byte in range(256) if not 32 <= byte < 127}
    escapes |= {ord("\\"): "\\\\", ord("\t"): "\\t", ord("\n"): "\\n", ord("\r"): "\\r"}
    with _vocabulary_path().open(encoding="utf-8") as lines:
        for line in lines:
            index, rest = line.split(" ", 1)
            literal = ast.literal_eval(rest.rsplit(" ", 1)[0])
            spelling = literal.encode() if isinstance(literal, str) else literal
            tokens[int(index)] = spelling.decode("latin-1").translate(escapes)
            kinds[int(index)] = TokenType.NORMAL

    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in kinds])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_eot_token_id(_BLANK_LINE)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_CHAT_TEMPLATE)


def _vocabulary_path() -> Path:
    """Find the file in the `rwkv` package without importing it, since its modules need PyTorch."""
    package = importlib.util.find_spec("rwkv")
    for folder in (package and package.submodule_search_locations) or []:
        if (path := Path(folder, _VOCABULARY_FILE)).is_file():
            return path
    raise ValueError(extras.needs("the World vocabulary", "rwkv"))
