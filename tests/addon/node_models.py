"""The models that record_node.cjs asks about. As a program, it writes them into the folder that is given."""

import sys
from pathlib import Path

import gguf
from safety.tiny_recurrent import write_recurrent_model
from support import SMOL
from tiny_hybrid import write_hybrid_model
from tiny_swa import write_swa_model

import llamaaddon


def write_models(folder):
    """Each is NAME.gguf, except the two parts of a split copy of `plain`."""
    (folder / "smol.gguf").symlink_to(llamaaddon.resolve_model(f"{SMOL}:F16"))
    write_swa_model(folder / "window.gguf")
    write_hybrid_model(folder / "hybrid.gguf")
    write_recurrent_model(folder / "recurrent.gguf", 2)
    write_split(write_swa_model(folder / "plain.gguf", window=0), folder / "split.gguf")
    return folder


def write_split(source, target):
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, architecture, split_max_tensors=len(reader.tensors) // 2 + 1)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write_models(Path(sys.argv[1]))
