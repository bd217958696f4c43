#include "device.hpp"

#include <future>
#include <string_view>

#include "runtime/log.hpp"

#ifndef _WIN32
#include <dlfcn.h>
#endif

namespace addon {

bool is_stuck(ggml_backend_dev_t device) {
    if (!recording_was_cut_short()) return false;
    const std::string_view backend = ggml_backend_reg_name(ggml_backend_dev_backend_reg(device));
    return backend == "CUDA" || backend == "ROCm";
}

// On a thread of its own, since CUDA keeps the current device and the last error for each thread.
// The caller's would be changed under any other library that uses them, and under a later batch.
std::string measure(ggml_backend_dev_t device, ggml_backend_dev_props& properties) {
    const auto ask = [&]() -> std::string {
        AssertionsThrow guard;
        std::string failure = is_stuck(device) ? kStuck : "";
        start_transcript();
        try {
            ggml_backend_dev_get_props(device, &properties);
        } catch (const std::exception& error) {
            failure = error.what();
            properties.memory_free = properties.memory_total = 0;
        }
        for (const auto& [level, text] : take_transcript()) {
            if (level <= 3 && properties.memory_total == 0) return text;
        }
        return failure;
    };
    return std::async(std::launch::async, ask).get();
}

void abandon(ggml_backend_reg_t backend) {
#ifndef _WIN32
    Dl_info module;  // unloading it would run its destructors
    if (dladdr(backend, &module)) dlopen(module.dli_fname, RTLD_NOW | RTLD_NOLOAD);
#endif
    ggml_backend_unload(backend);
}

}  // namespace addon
