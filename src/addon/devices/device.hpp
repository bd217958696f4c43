// Asking a GPU's driver without letting its failure end the process.
#pragma once

#include <string>

#include "ggml-backend.h"

namespace addon {

// llama.cpp frees a context on a CUDA or HIP card only when no graph is being recorded, so after a recording was
// cut short it would wait for ever. On such a card no context may be freed, and so no context or load may start.
bool is_stuck(ggml_backend_dev_t device);
inline constexpr const char* kStuck =
    "a GPU ran out of memory while it recorded a graph; restart the process, and leave more of its memory free";

// Fills `properties`. Returns why the device cannot be used, such as its driver's complaint, or else "".
std::string measure(ggml_backend_dev_t device, ggml_backend_dev_props& properties);

// Takes a back end and its devices off llama.cpp's lists. None of its code runs, then or before the process ends.
void abandon(ggml_backend_reg_t backend);

}  // namespace addon
