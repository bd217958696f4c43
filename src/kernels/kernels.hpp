// CPU kernels that plug into ggml: all that a caller needs. See docs/contributors/architecture.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace kernels {

struct InstructionSet;

struct Offer {
    const char* name;
    const InstructionSet* set;  // null if it cannot run here,
    const char* obstacle;       // and then why
};

// Every instruction set, the fastest first.
std::vector<Offer> offers();

// Hooks into ggml's CPU device, once that is loaded. Nothing changes outside a `Scope`.
void install();

// The tokens whose logits are worth computing for a draft. The others' may come out as -inf.
struct Shortlist {
    static constexpr size_t kGroup = 32;
    std::vector<uint8_t> groups;  // of consecutive tokens; those past its end are wanted
    bool only_cells = false;      // matter of a batch that has no logits

    bool has_any(size_t first, size_t end) const {
        for (size_t group = first / kGroup; group * kGroup < end; ++group) {
            if (group >= groups.size() || groups[group]) return true;
        }
        return false;
    }
};

struct Choice {
    const InstructionSet* set = nullptr;  // null leaves everything to ggml

    enum Weights {
        kNotLoading,
        kLeaveToGgml,  // which may repack some types itself
        kLeave,        // in the file's layout, so that a mapping stays shared
        kPackRead,     // from a buffer that the file is read into
        kPackMapped    // from a mapping of the file, whose pages are let go as they are packed
    } weights = kNotLoading;

    const Shortlist* shortlist = nullptr;  // which a back end consults in each graph
};

// While one exists, the weights that this thread loads and the CPU back ends that it creates follow the choice.
class Scope {
public:
    explicit Scope(const Choice& choice);
    Scope(const Scope&) = delete;
    ~Scope();

    static const Choice& current();

private:
    const Choice outer_;
};

}  // namespace kernels
