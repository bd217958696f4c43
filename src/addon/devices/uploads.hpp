// When a GPU is sent weights that live in RAM, to multiply a batch by them.
#pragma once

#include "ggml-backend.h"

namespace addon {

// llama.cpp does that from 32 tokens on. But a mixture spreads those over its experts, and the CPU is done with
// so few for each long before the experts could be sent. From now on this device waits for more.
void upload_experts_only_for_long_batches(ggml_backend_dev_t device);

}  // namespace addon
