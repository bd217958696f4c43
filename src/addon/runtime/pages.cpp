#include "pages.hpp"

#if __has_include("ggml-backend-impl.h") && !defined(_WIN32)

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <string_view>

#include "ggml-backend-impl.h"

namespace addon {
namespace {

constexpr size_t kHugePage = 2 << 20;

thread_local int scopes = 0;
decltype(ggml_backend_buffer_type_i::alloc_buffer) allocate_as_usual;

// For the huge pages that the range touches.
void advise([[maybe_unused]] const ggml_backend_buffer& buffer, [[maybe_unused]] void* data, [[maybe_unused]] size_t size,
            [[maybe_unused]] bool huge) {
#ifdef MADV_HUGEPAGE
    const uintptr_t base = uintptr_t(buffer.context), start = std::max(uintptr_t(data) / kHugePage * kHugePage, base);
    const uintptr_t end = std::min<uintptr_t>(GGML_PAD(uintptr_t(data) + size, kHugePage), base + buffer.size);
    madvise(reinterpret_cast<void*>(start), end - start, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
}

// Each layer's keys and values fill up from their start, where a huge page would cost 2 MiB for the first token.
ggml_status init_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
    const std::string_view kind = std::string_view(tensor->name).substr(0, 7);
    if (!tensor->view_src && (kind == "cache_k" || kind == "cache_v")) advise(*buffer, tensor->data, kHugePage / 2, false);
    return GGML_STATUS_SUCCESS;
}

void clear(ggml_backend_buffer_t buffer, uint8_t value) {
#ifdef __linux__
    if (value == 0 && madvise(buffer->context, buffer->size, MADV_DONTNEED) == 0) return;
#else
    constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (value == 0 && mmap(buffer->context, buffer->size, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED) return;
#endif
    std::memset(buffer->context, value, buffer->size);
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    if (scopes == 0 || size < kHugePage) return allocate_as_usual(type, size);
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return allocate_as_usual(type, size);  // which says why it fails
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(data, size);
    buffer->buft = type;
    buffer->iface.clear = clear;
    buffer->iface.init_tensor = init_tensor;
    buffer->iface.free_buffer = [](ggml_backend_buffer_t self) { munmap(self->context, self->size); };
    advise(*buffer, data, size, true);
    return buffer;
}

}  // namespace

const bool LazyPages::kAvailable = true;

LazyPages::LazyPages() {
    static std::once_flag once;
    std::call_once(once, [] {
        allocate_as_usual = ggml_backend_cpu_buffer_type()->iface.alloc_buffer;
        ggml_backend_cpu_buffer_type()->iface.alloc_buffer = allocate;
    });
    ++scopes;
}

LazyPages::~LazyPages() { --scopes; }

}  // namespace addon

#else

const bool addon::LazyPages::kAvailable = false;
addon::LazyPages::LazyPages() {}
addon::LazyPages::~LazyPages() {}

#endif
