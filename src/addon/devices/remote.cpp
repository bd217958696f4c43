#include "remote.hpp"

#include <atomic>

#include "ggml-rpc.h"
#include "model/model.hpp"

namespace addon {
namespace {

template <class Function>
Function* rpc_function(const char* name) {
    ggml_backend_reg_t backend = ggml_backend_reg_by_name("RPC");
    void* function = backend ? ggml_backend_reg_get_proc_address(backend, name) : nullptr;
    if (!function) throw std::runtime_error("this llama.cpp has no RPC back end: build it with GGML_RPC=ON");
    return reinterpret_cast<Function*>(function);
}

}  // namespace

Remote::Remote(std::string worker, const std::string& endpoint, std::unique_ptr<Relay> relay)
    : address(std::move(worker)), process_(current_process()), relay_(std::move(relay)) {
    // llama.cpp remembers an endpoint's devices for good, though another worker may answer there next time.
    // It ignores what follows the port, so each connection gets a name of its own.
    static std::atomic<int> connections{0};
    const std::string name = endpoint + (relay_ ? " to " + address : "") + " #" + std::to_string(++connections);
    const auto add_server = rpc_function<decltype(ggml_backend_rpc_add_server)>("ggml_backend_rpc_add_server");
    if (ggml_backend_reg_t server = add_server(name.c_str())) {
        for (size_t i = 0; i < ggml_backend_reg_dev_count(server); ++i) devices.push_back(ggml_backend_reg_dev_get(server, i));
        held_ = ggml_backend_dev_init(devices.at(0), nullptr);
    }
    if (!held_) throw std::runtime_error(relay_ && relay_->failure() ? relay_->failure() : "");
    if (relay_) relay_->stop_listening();
}

Remote::~Remote() {
    if (process_ == current_process()) {
        ggml_backend_free(held_);
    } else {
        static_cast<void>(relay_.release());  // the sockets are the parent's
    }
}

bool Remote::usable() const { return process_ == current_process() && !(relay_ && relay_->failure()); }

void Remote::check() const {
    if (const char* failure = relay_ ? relay_->failure() : nullptr) {
        throw WorkerLost("the RPC worker " + address + " failed: " + failure + ". Load the model again once it is back");
    }
}

void serve(const std::string& endpoint, std::vector<ggml_backend_dev_t> devices, int threads) {
    const auto start = rpc_function<decltype(ggml_backend_rpc_start_server)>("ggml_backend_rpc_start_server");
    start(endpoint.c_str(), nullptr, size_t(threads), devices.size(), devices.data());
}

}  // namespace addon
