// The types whose weights are looked up in a codebook, four or eight at a time, and then given signs.
//
// An entry has 16 bits: for each of its weights in turn, the rank of its size among kSizes. A step takes every
// fourth of 16 columns, so that each of its bytes comes from another part of the entries by one shift.
#pragma once

#include "formats.hpp"

namespace kernels {
namespace {

constexpr uint32_t kEachShort = 0x00010001;

// The two lowest fields of that many bits, each in a short.
template <int kBits>
KERNELS_INLINE Words spread(Words fields) {
    constexpr uint32_t kField = (1 << kBits) - 1;
    return (fields & kField) | (fields << (16 - kBits) & kField << 16);
}

// Of each eight signs the file may hold seven, and the last makes their number even.
KERNELS_INLINE Words with_parity(Words sevens) {
    static constexpr uint8_t kOdd[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return sevens | look_up(kOdd, (sevens ^ sevens >> 4) & 0xf * kEachShort);
}

// For each run of 16 columns, `Own` supplies rank(run) and signs(run): eight signs in each short.
template <class Own, class Base, int group_columns, int... kSizes>
struct Coded : Base {
    using Base::Base;
    static constexpr int kSize[8] = {kSizes...}, kRuns = group_columns / 16;
    static constexpr int kOffset = kSize[sizeof...(kSizes) - 1], kLargest = 2 * kOffset, kGroupColumns = group_columns;
    static constexpr bool kTransposed = true;

    // In a pass of its own, so that the codebook can stay in registers.
    KERNELS_INLINE void look_up_groups(const uint16_t* codebook, int first, int end) {
        _Pragma("GCC unroll 1") for (int run = first * kRuns; run < end * kRuns; ++run) own().rank(codebook, run,
                                                                                                   ranks_[run]);
    }

    KERNELS_INLINE Words quants(int group, int step) const {
        static constexpr uint8_t kLevels[16] = {level(0),  level(1),  level(2),  level(3), level(4),  level(5),
                                                level(6),  level(7),  level(8),  level(9), level(10), level(11),
                                                level(12), level(13), level(14), level(15)};
        const int run = group * kRuns + step / 4, bit = step % 4 * kBits;
        const Words signs = own().signs(run), nibbles = signs | signs << 4;
        const Words rank = ranks_[run][bit / 8] >> bit % 8 & (kBits == 2 ? 3 : 7) * kEachByte;
        return look_up(kLevels, rank | (nibbles << (3 - step % 4) & 8 * kEachByte));
    }

protected:
    static constexpr int kBits = sizeof...(kSizes) > 4 ? 4 : 2;  // of a rank
    static constexpr uint8_t level(int code) { return kOffset + (code < 8 ? kSize[code] : -kSize[code - 8]); }

    KERNELS_INLINE const Own& own() const { return static_cast<const Own&>(*this); }
    KERNELS_INLINE Floats odd_multiple(Words nibble, float factor) const {
        return this->half() * factor * to_floats(Ints(nibble << 1 & 30) + 1);
    }
    // From four entries. The ninth bits of their indexes are the two lowest of each short of `high`.
    template <int kEntries>
    static KERNELS_INLINE void rank_fours(const uint16_t* codebook, Words bytes, Words high, Words* ranks) {
        constexpr uint32_t kLow = 0xff * kEachShort, kNinth = 0x100 * kEachShort;
        const Words even = look_up<kEntries>(codebook, (bytes & kLow) | (high << 8 & kNinth));
        const Words odd = look_up<kEntries>(codebook, (bytes >> 8 & kLow) | (high << 7 & kNinth));
        ranks[0] = (even & kLow) | (odd << 8 & ~kLow);
        ranks[1] = (even >> 8 & kLow) | (odd & ~kLow);
    }

private:
    Words ranks_[16][kBits / 2];
};

// For each group: a word of indexes, and a word of signs and the scale.
struct IQ2_XXS : Coded<IQ2_XXS, Block<16, 256, 66, 2>, 32, 8, 25, 43> {
    using Coded::Coded;
    KERNELS_INLINE void rank(const uint16_t* codebook, int run, Words* ranks) const {
        *ranks = look_up<256>(codebook, spread<8>(word(run & ~1) >> run % 2 * 16));
    }
    KERNELS_INLINE Words signs(int run) const { return with_parity(spread<7>(word(run | 1) >> run % 2 * 14)); }
    KERNELS_INLINE Floats scale(int group) const { return odd_multiple(word(2 * group + 1) >> 28, 0.125f); }
};

// 16 words whose shorts have an index and signs, and 2 of scales.
struct IQ2_XS : Coded<IQ2_XS, Block<17, 256, 74, 2>, 16, 8, 25, 43> {
    using Coded::Coded;
    KERNELS_INLINE void rank(const uint16_t* codebook, int run, Words* ranks) const {
        *ranks = look_up<512>(codebook, word(run) & 511 * kEachShort);
    }
    KERNELS_INLINE Words signs(int run) const { return with_parity(word(run) >> 9 & 127 * kEachShort); }
    KERNELS_INLINE Floats scale(int group) const { return odd_multiple(field<4>(16, group), 0.125f); }
};

// 8 words of indexes, 8 of signs, 2 of the indexes' two high bits, and 2 of scales.
struct IQ2_S : Coded<IQ2_S, Block<22, 256, 82, 2>, 16, 8, 25, 43> {
    using Coded::Coded;
    KERNELS_INLINE void rank(const uint16_t* codebook, int run, Words* ranks) const {
        *ranks = look_up<1024>(codebook, spread<8>(field<16>(0, run)) | spread<2>(field<4>(16, run)) << 8);
    }
    KERNELS_INLINE Words signs(int run) const { return spread<8>(field<16>(8, run)); }
    KERNELS_INLINE Floats scale(int group) const { return odd_multiple(field<4>(18, group), 0.125f); }
};

// 16 words of indexes, and for each group a word of signs and the scale.
struct IQ3_XXS : Coded<IQ3_XXS, Block<18, 256, 98, 2>, 32, 4, 12, 20, 28, 36, 44, 52, 62> {
    using Coded::Coded;
    KERNELS_INLINE void rank(const uint16_t* codebook, int run, Words* ranks) const {
        rank_fours<256>(codebook, word(run), Words{}, ranks);
    }
    KERNELS_INLINE Words signs(int run) const { return with_parity(spread<7>(word(16 + run / 2) >> run % 2 * 14)); }
    KERNELS_INLINE Floats scale(int group) const { return odd_multiple(word(16 + group) >> 28, 0.25f); }
};

// 16 words of indexes, 2 of their ninth bits, 8 of signs, and 1 of scales.
struct IQ3_S : Coded<IQ3_S, Block<21, 256, 110, 2>, 32, 1, 3, 5, 7, 9, 11, 13, 15> {
    using Coded::Coded;
    KERNELS_INLINE void rank(const uint16_t* codebook, int run, Words* ranks) const {
        rank_fours<512>(codebook, word(run), spread<2>(field<4>(16, run)), ranks);
    }
    KERNELS_INLINE Words signs(int run) const { return spread<8>(field<16>(18, run)); }
    KERNELS_INLINE Floats scale(int group) const { return odd_multiple(field<4>(26, group), 1); }
};

}  // namespace
}  // namespace kernels
