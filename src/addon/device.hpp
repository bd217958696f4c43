// Asking a GPU's driver without letting its failure end the process.
#pragma once

#include <string>

#include "ggml-backend.h"

namespace addon {

// Fills `properties`. Returns the driver's complaint if it could not say how much memory the device has, else "".
std::string measure(ggml_backend_dev_t device, ggml_backend_dev_props& properties);

// Takes a back end and its devices off llama.cpp's lists. None of its code runs, then or before the process ends.
void abandon(ggml_backend_reg_t backend);

}  // namespace addon
