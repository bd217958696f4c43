// The four entries of ggml's CPU device that are wrapped. They are reached through the registry, so this works
// for whichever CPU module was loaded, and links to none.

#include <cstring>
#include <memory>
#include <mutex>

#include "ggml-backend-impl.h"
#include "kernels.hpp"
#include "plan.hpp"
#include "weights.hpp"

namespace kernels {
namespace {

ggml_backend_device_i cpu;  // as ggml made it
ggml_backend_reg_i registry;
constexpr const char* kListBufferTypes = "ggml_backend_dev_get_extra_bufts";
constexpr const char* kSetAbortCallback = "ggml_backend_set_abort_callback";
ggml_backend_dev_get_extra_bufts_t list_ggml_buffer_types;
ggml_backend_set_abort_callback_t set_ggml_abort_callback;
ggml_backend_set_n_threads_t set_ggml_threads;

// ggml's CPU back end, given a rewritten graph. Sharing its identity and context keeps ggml's setters working.
struct Backend : ggml_backend {
    Backend(ggml_backend_t own, const Choice& choice)
        : ggml_backend(*own),
          inner(own),
          workspace{*choice.set, cpu.init_backend(own->device, nullptr), choice.shortlist} {
        set_ggml_threads(workspace.lone_cpu, 1);
        iface.free = [](ggml_backend_t self) { delete static_cast<Backend*>(self); };
        iface.graph_compute = compute;
        iface.graph_plan_create = nullptr;  // it would bypass the rewriting
        set_ggml_abort_callback(
            inner, [](void* outcome) { return !static_cast<Outcome*>(outcome)->poll(); }, &workspace.outcome);
    }
    ~Backend() {
        plan.reset();
        ggml_backend_free(workspace.lone_cpu);
        ggml_backend_free(inner);
    }

    // llama.cpp computes one graph over and over while only the token changes.
    static ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) {
        Backend& self = *static_cast<Backend*>(backend);
        if (!self.plan || graph->uid == 0 || graph->uid != self.planned) {
            self.plan.reset();
            self.plan = std::make_unique<Plan>(*graph, self.workspace);
            self.planned = graph->uid;
        }
        return self.plan->compute(self.inner);
    }

    const ggml_backend_t inner;
    Workspace workspace;
    std::unique_ptr<Plan> plan;
    uint64_t planned = 0;
};

ggml_backend_t init_backend(ggml_backend_dev_t device, const char* parameters) {
    ggml_backend_t backend = cpu.init_backend(device, parameters);
    return backend && Scope::current().set ? new Backend(backend, Scope::current()) : backend;
}

// ggml asks between nodes. One of ours may be most of a graph, so a team asks between its tasks too.
void set_abort_callback(ggml_backend_t backend, ggml_abort_callback callback, void* data) {
    if (backend->iface.graph_compute != Backend::compute) return set_ggml_abort_callback(backend, callback, data);
    Outcome& outcome = static_cast<Backend*>(backend)->workspace.outcome;
    outcome.should_abort = callback;
    outcome.abort_data = data;
}

bool supports_buffer_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    return is_packing(type) || cpu.supports_buft(device, type);
}

// A loader asks this about each weight in each buffer type in turn, and takes the first that agrees.
bool supports_op(ggml_backend_dev_t device, const ggml_tensor* op) {
    const Choice& choice = Scope::current();
    for (const ggml_tensor* source : op->src) {
        if (!choice.set || choice.weights == Choice::kNotLoading) break;
        if (!source || !source->buffer || ggml_backend_buffer_is_host(source->buffer)) continue;
        const bool ours = source == op->src[0] && is_worth_packing(*choice.set, *op);
        if (is_packing(source->buffer->buft))
            return ours && (choice.weights == Choice::kPackRead || choice.weights == Choice::kPackMapped);
        // ggml would make a private copy, in a layout that only it can read.
        if (ours && choice.weights == Choice::kLeave) return false;
    }
    return cpu.supports_op(device, op);
}

ggml_backend_buffer_type_t* list_buffer_types(ggml_backend_dev_t device) {
    thread_local std::vector<ggml_backend_buffer_type_t> types;
    types.clear();
    if (const InstructionSet* set = Scope::current().set) types.push_back(packing_buffer_type(*set, device));
    for (ggml_backend_buffer_type_t* type = list_ggml_buffer_types(device); *type; ++type) types.push_back(*type);
    types.push_back(nullptr);
    return types.data();
}

void* get_proc_address(ggml_backend_reg_t self, const char* name) {
    if (std::strcmp(name, kListBufferTypes) == 0) return reinterpret_cast<void*>(list_buffer_types);
    if (std::strcmp(name, kSetAbortCallback) == 0) return reinterpret_cast<void*>(set_abort_callback);
    return registry.get_proc_address(self, name);
}

}  // namespace

void install() {
    static std::once_flag once;
    std::call_once(once, [] {
        ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
        cpu = device->iface;
        registry = device->reg->iface;
        list_ggml_buffer_types =
            decltype(list_ggml_buffer_types)(registry.get_proc_address(device->reg, kListBufferTypes));
        set_ggml_abort_callback =
            decltype(set_ggml_abort_callback)(registry.get_proc_address(device->reg, kSetAbortCallback));
        set_ggml_threads =
            decltype(set_ggml_threads)(registry.get_proc_address(device->reg, "ggml_backend_set_n_threads"));
        // ggml allocates on cache lines, but would place tensors on half lines, where each wide access takes two.
        ggml_backend_cpu_buffer_type()->iface.get_alignment = [](ggml_backend_buffer_type_t) -> size_t { return 64; };
        device->iface.init_backend = init_backend;
        device->iface.supports_buft = supports_buffer_type;
        device->iface.supports_op = supports_op;
        device->reg->iface.get_proc_address = get_proc_address;
    });
}

}  // namespace kernels
