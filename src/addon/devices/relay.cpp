#include "relay.hpp"

#include <stdexcept>

#include "ggml-rpc.h"

#if !defined(_WIN32) && RPC_PROTO_MAJOR_VERSION == 10 && RPC_PROTO_MINOR_VERSION == 0

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <thread>
#include <vector>

namespace addon {
namespace {

// A request is a command byte, a 64-bit size and a body. A reply is a 64-bit size and a body.
constexpr size_t kSize = sizeof(uint64_t), kHeader = 1 + kSize, kChunk = 1 << 18;
constexpr size_t kVersionBytes = 4, kTransportBytes = 24;  // the two parts of a greeting
constexpr uint64_t kPage = 4096;                           // serves as any address or alignment

// The commands that get a reply.
enum Command : uint8_t {
    kAllocate = 0,
    kAlignment = 1,
    kLargestBuffer = 2,
    kBufferBase = 3,
    kSetByHash = 7,
    kRead = 8,
    kCopy = 9,
    kMemory = 11,
    kAllocationSize = 13,
    kHello = 14,
    kDeviceCount = 15,
    kReadRows = 19,
    kJoinPeers = 20,
};

struct Reply {
    uint64_t size;
    std::array<uint64_t, 2> stand_in{};  // how a made-up reply starts; the rest is zeros
};

uint64_t number_at(const char* bytes) {
    uint64_t number;
    std::memcpy(&number, bytes, kSize);
    return number;
}

// Sets `reply` if the request that ends at `end` gets one. Every made-up reply reports success,
// because llama.cpp asserts on several kinds of failure.
bool expects(Reply& reply, uint8_t command, const char* end) {
    switch (command) {
        case kAllocate: reply = {16, {kPage, number_at(end - kSize)}}; return true;
        case kAlignment: case kBufferBase: reply = {8, {kPage}}; return true;
        case kLargestBuffer: reply = {8, {UINT64_MAX}}; return true;
        case kMemory: reply = {16}; return true;
        case kAllocationSize: reply = {8}; return true;
        case kDeviceCount: reply = {4}; return true;
        case kSetByHash: case kCopy: case kJoinPeers: reply = {1}; return true;
        case kRead: reply = {number_at(end - kSize)}; return true;
        case kReadRows: reply = {number_at(end - 3 * kSize) * number_at(end - 2 * kSize)}; return true;
        default: return false;
    }
}

template <class Transfer>
bool transfer_all(size_t size, Transfer transfer) {
    for (size_t done = 0; done < size;) {
        const ssize_t count = transfer(done, size - done);
        if (count == 0) errno = ECONNRESET;
        if (count <= 0 && errno != EINTR) return false;
        if (count > 0) done += size_t(count);
    }
    return true;
}

bool read_all(int socket, char* data, size_t size) {
    return transfer_all(size, [&](size_t done, size_t left) { return recv(socket, data + done, left, 0); });
}

bool write_all(int socket, const char* data, size_t size) {
    return transfer_all(size, [&](size_t done, size_t left) { return send(socket, data + done, left, MSG_NOSIGNAL); });
}

void set_read_timeout(int socket, int seconds) {
    const timeval timeout{seconds, 0};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
}

}  // namespace

struct Relay::Link {
    Link(int listener, int worker) : listener(listener), worker(worker) {}
    ~Link() {
        close(listener);
        close(worker);
    }

    void run() {
        while (listening) {
            pollfd waiting{listener, POLLIN, 0};
            if (poll(&waiting, 1, 100) <= 0) continue;
            const int client = accept(listener, nullptr, nullptr), on = 1;
            if (client < 0) continue;
            fcntl(client, F_SETFD, FD_CLOEXEC);
            setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
            if (greet(client)) {
                while (pass_request(client)) {}
            }
            close(client);
        }
    }

    // llama.cpp connects more than once, but a worker takes one greeting; its answer is kept.
    bool greet(int client) {
        std::array<char, kHeader + kTransportBytes> hello;
        if (!read_all(client, hello.data(), hello.size()) || hello[0] != kHello) return false;
        if (!greeted && !failure) {
            std::fill(hello.begin() + kHeader, hello.end(), 0);  // no RDMA, which would go around the relay
            if (!write_all(worker, hello.data(), hello.size()) || !read_all(worker, greeting.data(), greeting.size())) {
                fail(errno == EAGAIN ? "it does not answer; a worker serves one client at a time, and may have another"
                                     : "it hung up; it is not a llama.cpp worker, or runs another version");
            } else if (number_at(greeting.data()) != greeting.size() - kSize) {
                fail("its answer is not that of a llama.cpp worker of this version");
            } else {
                std::fill(greeting.end() - kTransportBytes, greeting.end(), 0);
                set_read_timeout(worker, 0);
                greeted = true;
            }
        }
        return greeted && write_all(client, greeting.data(), greeting.size());
    }

    // Returns false when llama.cpp has hung up.
    bool pass_request(int client) {
        char* const data = buffer.data();
        if (!read_all(client, data, kHeader)) return false;
        const uint8_t command = uint8_t(data[0]);
        uint64_t left = number_at(data + 1);
        size_t filled = 0;
        for (size_t start = kHeader; start || left; start = 0) {
            const size_t count = std::min<uint64_t>(left, kChunk);
            if (!read_all(client, data + start, count)) return false;
            filled = start + count;
            left -= count;
            if (!failure && !write_all(worker, data, filled)) fail(kLost);
        }
        Reply reply{0};
        return !expects(reply, command, data + filled) || pass_reply(client, reply);
    }

    bool pass_reply(int client, Reply reply) {
        char* const data = buffer.data();
        if (!failure && !read_all(worker, data, kSize)) fail(kLost);
        if (!failure && number_at(data) != reply.size) fail("it sent a malformed reply");
        std::memcpy(data, &reply.size, kSize);
        uint64_t left = reply.size;
        for (size_t start = kSize; start || left; start = 0) {
            const size_t count = std::min<uint64_t>(left, kChunk);
            if (!failure && !read_all(worker, data + start, count)) fail(kLost);
            if (failure) {
                std::memset(data + start, 0, count);
                if (start) std::memcpy(data + start, reply.stand_in.data(), sizeof reply.stand_in);
            }
            if (!write_all(client, data, start + count)) return false;
            left -= count;
        }
        return true;
    }

    void fail(const char* why) {
        failure = why;
        shutdown(worker, SHUT_RDWR);
    }

    static constexpr const char* kLost = "the connection was lost";
    const int listener, worker;
    std::atomic<bool> listening{true};
    std::atomic<const char*> failure{nullptr};
    bool greeted = false;
    std::array<char, kSize + kVersionBytes + kTransportBytes> greeting{};
    std::vector<char> buffer = std::vector<char>(kHeader + kChunk);
};

bool Relay::available() { return true; }

Relay::Relay(int listener, int worker, int greeting_seconds) : link_(std::make_shared<Link>(listener, worker)) {
    set_read_timeout(worker, greeting_seconds);
    std::thread([link = link_] { link->run(); }).detach();
}

Relay::~Relay() {
    stop_listening();
    link_->fail(Link::kLost);
}

void Relay::stop_listening() {
    link_->listening = false;
    shutdown(link_->listener, SHUT_RDWR);
}

const char* Relay::failure() const { return link_->failure; }

}  // namespace addon

#else

namespace addon {

bool Relay::available() { return false; }
Relay::Relay(int, int, int) { throw std::logic_error("this build has no relay"); }
Relay::~Relay() = default;
void Relay::stop_listening() {}
const char* Relay::failure() const { return nullptr; }

}  // namespace addon

#endif
