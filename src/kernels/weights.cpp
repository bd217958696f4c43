#include "weights.hpp"

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "ggml-backend-impl.h"
#include "kernels.hpp"
#include "threads.hpp"

#ifndef _WIN32
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace kernels {
namespace {

const char* name(ggml_backend_buffer_type_t) { return "CPU_PACKED"; }

const InstructionSet& set_of(ggml_backend_buffer_type_t type) {
    return *static_cast<const InstructionSet*>(type->context);
}

// The pages stay in the system's file cache, and a later read finds them there.
void release_mapped([[maybe_unused]] const char* begin, [[maybe_unused]] const char* end) {
#ifndef _WIN32
    const uintptr_t page = sysconf(_SC_PAGESIZE);
    const uintptr_t first = GGML_PAD(uintptr_t(begin), page), last = uintptr_t(end) / page * page;
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
#endif
}

// From `first` up to `end`, counted through all the tensor's matrices.
void pack_tiles(const InstructionSet& set, const ggml_tensor& tensor, const char* data, int64_t first, int64_t end,
                bool mapped) {
    constexpr ptrdiff_t kReleaseEvery = 2 << 20;
    const auto pack = product_for(set, tensor)->pack;
    const int tiles = tile_count(set, tensor), rows = int(tensor.ne[1]);
    const auto source_of = [&](int64_t at) {
        const int row = rows < set.tile_rows ? 0 : first_row_of(int(at % tiles), set.tile_rows, rows);
        return data + at / tiles * tensor.nb[2] + row * tensor.nb[1];
    };
    const char* held = source_of(first);
    std::vector<char> padded(rows < set.tile_rows ? set.tile_rows * tensor.nb[1] : 0);
    for (int64_t at = first; at < end; ++at) {
        const Matrix packed = matrix_of(set, tensor, at / tiles);
        Matrix source{data + at / tiles * tensor.nb[2], rows, packed.columns, false};
        if (!padded.empty())
            source.data = std::copy_backward(source.data, source.data + tensor.nb[2], padded.data() + padded.size());
        if (mapped && source_of(at) - held > kReleaseEvery)
            release_mapped(std::exchange(held, source_of(at)), source_of(at));
        pack(source, int(at % tiles), const_cast<char*>(packed.data));
    }
    if (mapped) release_mapped(held, source_of(end));
}

void pack_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor, const void* data, size_t offset, size_t size) {
    const InstructionSet& set = set_of(buffer->buft);
    const Product* product = product_for(set, *tensor);
    GGML_ASSERT(product && product->pack && offset == 0 && size == ggml_nbytes(tensor));
    const bool mapped = Scope::current().weights == Choice::kPackMapped;
    const size_t parts = parts_to_fill(size), tiles = tile_count(set, *tensor) * tensor->ne[2];
    const char* source = static_cast<const char*>(data);
    in_parts(parts, [&](size_t part) {
        pack_tiles(set, *tensor, source, tiles * part / parts, tiles * (part + 1) / parts, mapped);
    });
}

void unpack_tensor(ggml_backend_buffer_t buffer, const ggml_tensor* tensor, void* data, size_t offset, size_t size) {
    const InstructionSet& set = set_of(buffer->buft);
    const ggml_tensor& whole = tensor->view_src ? *tensor->view_src : *tensor;
    std::vector<char> row(whole.nb[1]);
    offset += tensor->view_offs;
    for (size_t done = 0; done < size;) {
        const size_t index = (offset + done) / row.size(), skipped = (offset + done) % row.size();
        const size_t count = std::min(row.size() - skipped, size - done);
        product_for(set, whole)
            ->unpack(matrix_of(set, whole, index / whole.ne[1]), int(index % whole.ne[1]), row.data());
        std::memcpy(static_cast<char*>(data) + done, row.data() + skipped, count);
        done += count;
    }
}

// Plain memory, with only the two ways in and out that know the layout.
ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    if (!buffer) return nullptr;
    const ggml_backend_buffer_i plain = std::exchange(buffer->iface, {});
    buffer->buft = type;
    buffer->iface.free_buffer = plain.free_buffer;
    buffer->iface.get_base = plain.get_base;
    buffer->iface.clear = plain.clear;
    buffer->iface.set_tensor = pack_tensor;
    buffer->iface.get_tensor = unpack_tensor;
    return buffer;
}

// Read from ggml, by having it dequantize a block for each entry.
template <ggml_type kType, int kEntries, int kWeights, int kHighBitsAt>
const uint16_t* codebook() {
    alignas(64) static const auto entries = [] {
        float values[256];
        std::vector<float> sizes;
        for (int entry = 0; entry < kEntries; ++entry) {
            alignas(4) uint8_t block[128] = {0, 0x3c, uint8_t(entry)};  // its scale is 1
            block[kHighBitsAt] = uint8_t(entry >> 8);
            ggml_get_type_traits(kType)->to_float(block, values, 256);
            sizes.insert(sizes.end(), values, values + kWeights);
        }
        const std::set<float> distinct(sizes.begin(), sizes.end());
        std::array<uint16_t, kEntries + 1> made{};
        for (size_t at = 0; at < sizes.size(); ++at)
            made[at / kWeights] |= std::distance(distinct.begin(), distinct.find(sizes[at]))
                                   << at % kWeights * 16 / kWeights;
        return made;
    }();
    return entries.data();
}

const uint16_t* codebook_of(ggml_type type) {
    switch (type) {
        case GGML_TYPE_IQ2_XXS: return codebook<GGML_TYPE_IQ2_XXS, 256, 8, 3>();
        case GGML_TYPE_IQ2_XS: return codebook<GGML_TYPE_IQ2_XS, 512, 8, 3>();
        case GGML_TYPE_IQ2_S: return codebook<GGML_TYPE_IQ2_S, 1024, 8, 66>();
        case GGML_TYPE_IQ3_XXS: return codebook<GGML_TYPE_IQ3_XXS, 256, 4, 3>();
        case GGML_TYPE_IQ3_S: return codebook<GGML_TYPE_IQ3_S, 512, 4, 66>();
        default: return nullptr;
    }
}

size_t packed_matrix_bytes(const InstructionSet& set, const ggml_tensor& weights) {
    return size_t(tile_count(set, weights)) * set.tile_rows * weights.nb[1];
}

}  // namespace

ggml_backend_buffer_type_t packing_buffer_type(const InstructionSet& set, ggml_backend_dev_t cpu) {
    static std::mutex mutex;
    static auto& types = *new std::map<const InstructionSet*, ggml_backend_buffer_type>;  // models outlive main()
    const std::lock_guard lock(mutex);
    const auto [entry, is_new] = types.try_emplace(&set);
    ggml_backend_buffer_type& type = entry->second;
    if (is_new) {
        type.device = cpu;
        type.context = const_cast<InstructionSet*>(&set);
        type.iface.get_name = name;
        type.iface.alloc_buffer = allocate;
        type.iface.get_alignment = [](ggml_backend_buffer_type_t) -> size_t { return 64; };
        type.iface.get_alloc_size = [](ggml_backend_buffer_type_t self, const ggml_tensor* tensor) {
            return packed_matrix_bytes(set_of(self), *tensor) * size_t(tensor->ne[2]);
        };
    }
    return &type;
}

bool is_packing(ggml_backend_buffer_type_t type) { return type->iface.get_name == name; }

bool is_packed(const ggml_tensor& tensor) {
    const ggml_backend_buffer_t buffer = tensor.view_src ? tensor.view_src->buffer : tensor.buffer;
    return buffer && is_packing(buffer->buft);
}

const Product* product_for(const InstructionSet& set, const ggml_tensor& weights) {
    const int64_t columns = weights.ne[0], rows = weights.ne[1];
    if (columns == 0 || columns % kColumnStep || rows == 0 || std::max(columns, rows) > INT_MAX / 2)
        return nullptr;
    if (weights.ne[3] != 1 || !ggml_is_contiguous(&weights)) return nullptr;
    const Product* end = set.products + set.product_count;
    const Product* found =
        std::find_if(set.products, end, [&](const Product& one) { return one.type == weights.type; });
    return found == end ? nullptr : found;
}

bool is_worth_packing(const InstructionSet& set, const ggml_tensor& op) {
    const Product* product = product_for(set, *op.src[0]);
    // An output head may be the table of embeddings. In one buffer, the loader keeps a single copy for both.
    const bool may_be_tied = op.op == GGML_OP_GET_ROWS && std::strcmp(op.src[0]->name, "token_embd.weight") == 0;
    return product && product->pack && (op.op == GGML_OP_MUL_MAT || op.op == GGML_OP_MUL_MAT_ID || may_be_tied);
}

int tile_count(const InstructionSet& set, const ggml_tensor& weights) {
    return int((weights.ne[1] + set.tile_rows - 1) / set.tile_rows);
}

Matrix matrix_of(const InstructionSet& set, const ggml_tensor& weights, int64_t index) {
    const bool packed = is_packed(weights);
    const size_t stride = packed ? packed_matrix_bytes(set, weights) : weights.nb[2];
    return {static_cast<const char*>(weights.data) + index * stride, int(weights.ne[1]), int(weights.ne[0]), packed,
            codebook_of(weights.type)};
}

}  // namespace kernels
