// Carries llama.cpp's RPC traffic to a worker, and answers in the worker's place once it is gone.
//
// llama.cpp aborts the process, from a thread of its own, when a worker's socket fails. Behind a relay
// its socket never fails: calls finish on made-up replies, and the caller learns from `failure` that
// their results are worthless.
#pragma once

#include <memory>
#include <string>

namespace addon {

class Relay {
public:
    // False on Windows, and with a llama.cpp whose protocol is not the one that the relay knows.
    static bool available();

    // Takes over two blocking sockets: one that listens for llama.cpp, and one connected to the worker.
    Relay(int listener, int worker, int greeting_seconds);
    // Hangs up on the worker, which can then serve another client.
    ~Relay();

    void stop_listening();
    // What happened to the worker; null while it is in order.
    const char* failure() const;

private:
    struct Link;
    std::shared_ptr<Link> link_;  // shared with the thread, which ends when llama.cpp hangs up
};

}  // namespace addon
