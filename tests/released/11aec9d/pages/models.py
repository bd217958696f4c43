import llamaaddon

path = llamaaddon.resolve_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
print(path)

from llamaaddon.models import convert_model

path = convert_model("hf:sentence-transformers/all-MiniLM-L6-v2", output=None, type="q8_0")
