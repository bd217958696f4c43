"""Idefics 3 and SmolVLM: a Llama, and a SigLIP encoder that goes into a file of its own."""

from gguf import GGUFWriter

from llamaaddon.models.conversion.architectures import llama
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.modules import Named
from llamaaddon.models.conversion.refusal import require
from llamaaddon.models.conversion.tensors import Weights

_DEFAULTS = {  # transformers' own
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 32,
}
_LANCZOS = 1

default_type = llama.default_type


def metadata(folder: Folder) -> GGUFWriter:
    require("the text model", folder.config.get("text_config", {}).get("model_type", "llama"), "llama")
    projector_metadata(folder)
    return llama.metadata(folder)


def tensors(folder: Folder, weights: Weights) -> Named:
    with folder.weights() as encoder:  # so that a model whose encoder is refused is refused as a whole
        dict(projector_tensors(folder, encoder))
        encoder.refuse_remaining()
    weights.drop("model.vision_model.*", "model.connector.*")
    weights.rename(lambda name: name.replace("model.text_model.", "model."))
    return llama.tensors(folder, weights)


def projector_metadata(folder: Folder) -> GGUFWriter:
    vision, processor = _vision(folder), folder.json("processor_config.json", {}).get("image_processor")
    processor = processor or folder.json("preprocessor_config.json")
    require("the encoder's activation", vision.get("hidden_act", "gelu_pytorch_tanh"), "gelu_pytorch_tanh")
    require("num_channels", vision["num_channels"], 3)
    require("the resampling filter", processor.get("resample", _LANCZOS), _LANCZOS)
    require("the tile size", processor["max_image_size"]["longest_edge"], vision["image_size"])
    for step in ("do_resize", "do_image_splitting", "do_rescale", "do_normalize"):
        require(step, processor.get(step, True), True)

    writer = GGUFWriter(None, "clip")
    writer.add_type("mmproj")
    writer.add_clip_projector_type("idefics3")
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_preproc_image_size(processor["size"]["longest_edge"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision.get("layer_norm_eps", 1e-6))
    writer.add_vision_projection_dim(folder.config["hidden_size"])
    writer.add_vision_projector_scale_factor(vision["scale_factor"])
    writer.add_vision_image_mean([*map(float, processor.get("image_mean", [0.5] * 3))])
    writer.add_vision_image_std([*map(float, processor.get("image_std", [0.5] * 3))])
    return writer


def projector_tensors(folder: Folder, weights: Weights) -> Named:
    vision = _vision(folder)
    width, hidden, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    weights.drop("model.text_model.*", "lm_head.*")
    weights.rename(lambda name: name.removeprefix("model.").removeprefix("vision_model."))

    def module(source: str, name: str, *shape: int) -> Named:
        yield f"v.{name}.weight", weights.take(f"{source}.weight", *shape)
        yield f"v.{name}.bias", weights.take(f"{source}.bias", shape[0])

    for name, tensor in module("embeddings.patch_embedding", "patch_embd", width, 3, patch, patch):
        yield name, tensor.as_f32()
    places = weights.take("embeddings.position_embedding.weight", (vision["image_size"] // patch) ** 2, width)
    yield "v.position_embd.weight", places.as_f32()
    for layer in range(vision["num_hidden_layers"]):
        source, name = f"encoder.layers.{layer}", f"blk.{layer}"
        for part in ("q", "k", "v", "out"):
            yield from module(f"{source}.self_attn.{part}_proj", f"{name}.attn_{part}", width, width)
        for number in (1, 2):
            yield from module(f"{source}.layer_norm{number}", f"{name}.ln{number}", width)
        yield from module(f"{source}.mlp.fc1", f"{name}.ffn_up", hidden, width)
        yield from module(f"{source}.mlp.fc2", f"{name}.ffn_down", width, hidden)
    yield from module("post_layernorm", "post_ln", width)
    shape = folder.config["hidden_size"], width * vision["scale_factor"] ** 2
    yield "mm.model.fc.weight", weights.take("connector.modality_projection.proj.weight", *shape)


def _vision(folder: Folder) -> Json:
    vision: Json = _DEFAULTS | folder.config.get("vision_config", {})
    vision["scale_factor"] = folder.config.get("scale_factor", 2)
    for key in (*_DEFAULTS, "scale_factor"):
        if type(vision[key]) is not int or not 0 < vision[key] < 2**31:
            raise ValueError(
                f"the encoder's {key} in config.json must be an integer above 0, not {vision[key]!r}"
            )
    return vision
