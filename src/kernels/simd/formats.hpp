// How to read each type of weights from a packed block, for kLanes rows at once.
//
// A block is a run of groups, each with one scale. Four columns make a step, and
//     weight = scale(group) * (quants(group, step) - kOffset) + minimum(group)
// where the quants are unsigned bytes up to kLargest. Each scale is an exact product of the file's own.
#pragma once

#include "vectors.hpp"

namespace kernels {
namespace {

constexpr uint32_t kEachByte = 0x01010101, kLowNibbles = 0x0f * kEachByte;

// A block of the file is kWords words of 32 bits from byte kFirstWord, and maybe one half-precision scale.
template <int type, int columns, int bytes, int first_word = 0>
struct Block {
    static constexpr int kType = type, kColumns = columns, kBytes = bytes;
    static constexpr int kWords = bytes / 4, kFirstWord = first_word;
    static constexpr bool kHasHalf = bytes % 4 != 0;
    static constexpr int kHalf = first_word ? 0 : 4 * kWords;
    static constexpr int kGroupColumns = 32, kOffset = 0;
    static constexpr bool kHasMinimum = false;

    // What packing does to a word, besides moving it. Doing it again undoes it.
    template <class Word>
    static KERNELS_INLINE Word recode(int, Word word) {
        return word;
    }

    KERNELS_INLINE Block(const char* packed, int vector)
        : words_(packed + vector * sizeof(Words)), half_(packed + kWords * 4 * kTileRows + vector * 2 * kLanes) {}
    KERNELS_INLINE Words word(size_t index) const { return load<Words>(words_ + index * 4 * kTileRows); }
    KERNELS_INLINE Floats half() const { return load_halves(half_); }
    // Of 32 columns in four words, the first 16 are the low nibbles.
    KERNELS_INLINE Words nibbles(int first, int step) const {
        return word(first + step % 4) >> (step / 4 * 4) & kLowNibbles;
    }

private:
    const char *words_, *half_;
};

struct Q8_0 : Block<8, 32, 34, 2> {
    using Block::Block;
    static constexpr int kLargest = 255, kOffset = 128;
    template <class Word>
    static KERNELS_INLINE Word recode(int, Word word) {
        return word ^ 0x80 * kEachByte;
    }
    KERNELS_INLINE Words quants(int, int step) const { return word(step); }
    KERNELS_INLINE Floats scale(int) const { return half(); }
};

struct Q4_0 : Block<2, 32, 18, 2> {
    using Block::Block;
    static constexpr int kLargest = 15, kOffset = 8;
    KERNELS_INLINE Words quants(int, int step) const { return nibbles(0, step); }
    KERNELS_INLINE Floats scale(int) const { return half(); }
};

struct IQ4_NL : Block<20, 32, 18, 2> {
    using Block::Block;
    static constexpr int kLargest = 255, kOffset = 128;
    KERNELS_INLINE Words quants(int, int step) const {
        static constexpr uint8_t kLevels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                                129, 141, 153, 166, 181, 197, 217, 241};
        return look_up(load<__m128i>(kLevels), nibbles(0, step));
    }
    KERNELS_INLINE Floats scale(int) const { return half(); }
};

// Word kHigh has the fifth bit of each column, and the nibbles follow it.
template <class Base, int kHigh>
struct FiveBits : Base {
    using Base::Base;
    static constexpr int kLargest = 31;

    // The file has column c at bit c. Two exchanges put it in byte c % 4, the one that it will be needed in.
    template <class Word>
    static KERNELS_INLINE Word recode(int index, Word word) {
        if (index != kHigh) return word;
        const Word first = (word ^ word >> 14) & 0x0000cccc;
        word ^= first | first << 14;
        const Word second = (word ^ word >> 7) & 0x00aa00aa;
        return word ^ (second | second << 7);
    }
    KERNELS_INLINE Words quants(int, int step) const {
        const int bit = step % 2 * 4 + step / 2;
        const Words high = bit < 4 ? this->word(kHigh) << (4 - bit) : this->word(kHigh) >> (bit - 4);
        return this->nibbles(kHigh + 1, step) | (high & 0x10 * kEachByte);
    }
};

struct Q5_0 : FiveBits<Block<6, 32, 22, 2>, 0> {
    using FiveBits::FiveBits;
    static constexpr int kOffset = 16;
    KERNELS_INLINE Floats scale(int) const { return half(); }
};

struct Q5_1 : FiveBits<Block<7, 32, 24>, 1> {
    using FiveBits::FiveBits;
    static constexpr bool kHasMinimum = true;
    KERNELS_INLINE Floats scale(int) const { return low_halves(word(0)); }
    KERNELS_INLINE Floats minimum(int) const { return low_halves(word(0) >> 16); }
};

// Word 0 has two factors. Words 1 to 3 have a multiple of each, in six bits, for each of eight groups.
template <class Base>
struct SixBitScales : Base {
    static constexpr bool kHasMinimum = true;

    KERNELS_INLINE SixBitScales(const char* packed, int vector) : Base(packed, vector) {
        UNROLLED_FOR (int kind = 0; kind < 2; ++kind) {
            const Words own = this->word(1 + kind), shared = this->word(3) >> (4 * kind);
            multiples_[kind][0] = own & 0x3f * kEachByte;
            multiples_[kind][1] = (shared & kLowNibbles) | (own >> 2 & 0x30 * kEachByte);
        }
        factors_[0] = low_halves(this->word(0));
        factors_[1] = -low_halves(this->word(0) >> 16);
    }
    KERNELS_INLINE Floats scale(int group) const { return multiple(0, group); }
    KERNELS_INLINE Floats minimum(int group) const { return multiple(1, group); }
    // Two groups share eight words.
    KERNELS_INLINE Words nibbles(int first, int group, int step) const {
        return this->word(first + group / 2 * 8 + step) >> (group % 2 * 4) & kLowNibbles;
    }

private:
    KERNELS_INLINE Floats multiple(int kind, int group) const {
        return factors_[kind] * to_floats(Ints(multiples_[kind][group / 4] >> (group % 4 * 8) & 0xff));
    }
    Words multiples_[2][2];
    Floats factors_[2];
};

struct Q4_K : SixBitScales<Block<12, 256, 144>> {
    using SixBitScales::SixBitScales;
    static constexpr int kLargest = 15;
    KERNELS_INLINE Words quants(int group, int step) const { return nibbles(4, group, step); }
};

struct Q5_K : SixBitScales<Block<13, 256, 176>> {
    using SixBitScales::SixBitScales;
    static constexpr int kLargest = 31;
    KERNELS_INLINE Words quants(int group, int step) const {
        return nibbles(12, group, step) | (word(4 + step) >> group & kEachByte) << 4;
    }
};

// 32 words of nibbles, 16 of the two high bits, and a signed byte for each group's scale.
struct Q6_K : Block<14, 256, 210> {
    using Block::Block;
    static constexpr int kLargest = 63, kOffset = 32, kGroupColumns = 16;
    KERNELS_INLINE Words quants(int group, int step) const {
        const Words low = word(group / 8 * 16 + group % 4 * 4 + step) >> (group & 4);
        const Words high = word(32 + group / 8 * 8 + group % 2 * 4 + step) >> (group & 6);
        return (low & kLowNibbles) | (high & 3 * kEachByte) << 4;
    }
    KERNELS_INLINE Floats scale(int group) const {
        return half() * to_floats(Ints(word(48 + group / 4) << (24 - group % 4 * 8)) >> 24);
    }
};

// The floating-point types have no blocks, so any 32 columns serve as one.
struct F32 : Block<0, 32, 128> {
    using Block::Block;
    KERNELS_INLINE Floats column(int index) const { return Floats(word(index)); }
};

struct F16 : Block<1, 32, 64> {
    using Block::Block;
    KERNELS_INLINE Floats column(int index) const { return low_halves(word(index / 2) >> (index % 2 * 16)); }
};

struct BF16 : Block<30, 32, 64> {
    using Block::Block;
    KERNELS_INLINE Floats column(int index) const { return Floats(word(index / 2) >> (index % 2 * 16) << 16); }
};

}  // namespace
}  // namespace kernels
