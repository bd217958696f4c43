"""What comes with a folder's model. Each opening asks, so this imports no converter."""

import re
from pathlib import Path

from llamaaddon.models import files
from llamaaddon.models.conversion.bundled import jobs
from llamaaddon.models.conversion.folder import Folder
from llamaaddon.models.conversion.refusal import explaining

WITH_OUR_PROJECTOR = "Idefics3ForConditionalGeneration SmolVLMForConditionalGeneration"
_HEADS_APART = {"DeepseekV4ForCausalLM"}  # the others keep their draft head in the model's file


def side_files(source: Path) -> list[files.SideFile]:
    """Those that `write_side_file` converts."""
    with explaining(source):
        if files.is_adapter(source):
            return []
        folder = Folder(source)
        if folder.architecture in WITH_OUR_PROJECTOR.split():
            return ["mmproj"]
        found: list[files.SideFile] = []
        has_encoder = any(re.match("vis(ion|ual)_|thinker_", key) for key in folder.config)
        if has_encoder and folder.architecture in jobs.architectures()[1]:
            found.append("mmproj")
        if folder.architecture in _HEADS_APART and has_draft_head(folder):
            found.append("mtp")
        return found


def has_draft_head(folder: Folder) -> bool:
    """Its tensors are named for it, or are those of one more layer."""
    pattern = rf"mtp|nextn|^(model\.|language_model\.)*layers\.{folder.config.get('num_hidden_layers')}\."
    with folder.weights() as weights:
        return any(re.search(pattern, name) for name in weights.matching("*"))
