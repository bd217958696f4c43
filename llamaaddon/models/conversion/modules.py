"""Takes a checkpoint's modules under the names that the `gguf` package has for them."""

import functools
from collections.abc import Iterator, Mapping

import gguf

from llamaaddon.models.conversion.tensors import Tensor, Weights

Named = Iterator[tuple[str, Tensor]]
Shapes = Mapping[str, tuple[int, ...]]


def take_modules(
    weights: Weights, architecture: gguf.MODEL_ARCH, shapes: Shapes, layers: int = 1, biased: bool = False
) -> Named:
    """Yield the weight and the bias of each module in `shapes`, whose names have `{}` for the layer's number.

    Unless `biased`, only a matrix may have a bias, and it need not.
    """
    names = _names(architecture)
    for layer in range(layers):
        for module, shape in shapes.items():
            source, name = module.format(layer), names[module.format(0)].replace("blk.0.", f"blk.{layer}.")
            yield f"{name}.weight", weights.take(f"{source}.weight", *shape)
            if biased or (len(shape) == 2 and f"{source}.bias" in weights):
                yield f"{name}.bias", weights.take(f"{source}.bias", shape[0])


@functools.cache
def _names(architecture: gguf.MODEL_ARCH) -> gguf.TensorNameMap:
    return gguf.get_tensor_name_map(architecture, 1)
