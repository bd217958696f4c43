// The ggml buffer type that packs weights as they are loaded, and unpacks them for whoever reads them back.
#pragma once

#include "ggml-backend.h"
#include "instruction_set.hpp"

namespace kernels {

ggml_backend_buffer_type_t packing_buffer_type(const InstructionSet& set, ggml_backend_dev_t cpu);
bool is_packing(ggml_backend_buffer_type_t type);
// Whether a tensor, or the one that it is a view of, is in tiles.
bool is_packed(const ggml_tensor& tensor);

// Null unless the set covers this type and shape of weights.
const Product* product_for(const InstructionSet& set, const ggml_tensor& weights);
// Whether an operation's first source should be packed, as far as this use of it goes.
bool is_worth_packing(const InstructionSet& set, const ggml_tensor& op);

int tile_count(const InstructionSet& set, const ggml_tensor& weights);
// One of a tensor's matrices, such as an expert.
Matrix matrix_of(const InstructionSet& set, const ggml_tensor& weights, int64_t index);

}  // namespace kernels
