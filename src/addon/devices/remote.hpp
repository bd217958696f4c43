// Both ends of llama.cpp's RPC back end, reached through its registry so that it may be a module.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "ggml-backend.h"
#include "relay.hpp"

namespace addon {

struct WorkerLost : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// One open connection to a worker, shared by the models that use it. Its devices never enter
// llama.cpp's global list, so no other model can find them.
class Remote {
public:
    // Lets llama.cpp connect to `endpoint`: the relay's, or with no relay the worker's own.
    // Throws with the reason, if the relay knows one.
    Remote(std::string address, const std::string& endpoint, std::unique_ptr<Relay> relay);
    ~Remote();

    // False after the worker was lost, and in a forked child.
    bool usable() const;
    // Throws WorkerLost if anything that llama.cpp got from the worker so far may be made up.
    void check() const;

    const std::string address;
    std::vector<ggml_backend_dev_t> devices;

private:
    const int process_;
    std::unique_ptr<Relay> relay_;
    ggml_backend_t held_ = nullptr;  // llama.cpp hangs up whenever nothing of the worker's is in use
};

// Serves one client after another. Returns only on a failure, which is logged.
void serve(const std::string& endpoint, std::vector<ggml_backend_dev_t> devices, int threads);

}  // namespace addon
