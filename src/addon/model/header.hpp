// Measures the header of a GGUF file, which is all of it but the tensors' data.
#pragma once

#include <algorithm>
#include <memory>
#include <string>

#include "gguf.h"
#include "runtime/log.hpp"

namespace addon {

struct Header {
    size_t size = 0;          // with its padding; 0 if llama.cpp refuses it, which logs the reason
    size_t data_size = 0;     // of the tensors that it announces
    int part = 0, parts = 1;  // its place in a split model

    static Header of_file(const std::string& path) {
        const AssertionsThrow guard;
        return of({gguf_init_from_file(path.c_str(), {true, nullptr}), gguf_free});
    }

    static Header of_bytes(const void* data, size_t size) {
        const AssertionsThrow guard;
        return of({gguf_init_from_buffer(data, size, {true, nullptr}), gguf_free});
    }

private:
    static Header of(std::unique_ptr<gguf_context, decltype(&gguf_free)> owner) {
        const gguf_context* file = owner.get();
        if (!file) return {};
        const auto number = [&](const char* key) {
            const int64_t index = gguf_find_key(file, key);
            return index < 0 ? 0 : int(gguf_get_val_u16(file, index));
        };
        const int64_t last = gguf_get_n_tensors(file) - 1;
        const size_t data_size = last < 0 ? 0 : gguf_get_tensor_offset(file, last) + gguf_get_tensor_size(file, last);
        return {gguf_get_data_offset(file), data_size, number("split.no"), std::max(number("split.count"), 1)};
    }
};

}  // namespace addon
