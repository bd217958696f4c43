#include "uploads.hpp"

#if __has_include("ggml-backend-impl.h")

#include <map>
#include <mutex>

#include "ggml-backend-impl.h"

namespace addon {
namespace {

constexpr int64_t kTokensForEachExpert = 8;

std::mutex mutex;
auto& as_usual = *new std::map<ggml_backend_dev_t, decltype(ggml_backend_device_i::offload_op)>;  // outlives main()

bool is_worth_uploading(ggml_backend_dev_t device, const ggml_tensor* op) {
    const ggml_tensor *experts = op->src[0], *chosen = op->src[2];
    if (op->op == GGML_OP_MUL_MAT_ID && chosen && ggml_nelements(chosen) < kTokensForEachExpert * experts->ne[2])
        return false;
    const std::lock_guard lock(mutex);
    return as_usual.at(device)(device, op);
}

}  // namespace

void upload_experts_only_for_long_batches(ggml_backend_dev_t device) {
    const std::lock_guard lock(mutex);
    if (!device->iface.offload_op || device->iface.offload_op == is_worth_uploading) return;
    as_usual[device] = device->iface.offload_op;
    device->iface.offload_op = is_worth_uploading;
}

}  // namespace addon

#else

void addon::upload_experts_only_for_long_batches(ggml_backend_dev_t) {}

#endif
