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

// A block of the file is kWords words of 32 bits from byte kFirstWord, and maybe a scale of one or two bytes.
template <int type, int columns, int bytes, int first_word = 0>
struct Block {
    static constexpr int kType = type, kColumns = columns, kBytes = bytes;
    static constexpr int kWords = bytes / 4, kFirstWord = first_word;
    static constexpr int kScaleBytes = bytes % 4, kScaleAt = first_word ? 0 : 4 * kWords;
    static constexpr int kGroupColumns = 32, kOffset = 0;
    static constexpr bool kHasMinimum = false, kTransposed = false;  // as `to_bytes` orders the columns

    // What packing does to a word, besides moving it. Doing it again undoes it.
    template <class Word>
    static KERNELS_INLINE Word recode(int, Word word) {
        return word;
    }

    KERNELS_INLINE Block(const char* packed, int vector)
        : words(packed + vector * sizeof(Words)),
          scales(packed + kWords * 4 * kTileRows + vector * kScaleBytes * kLanes) {}
    KERNELS_INLINE void look_up_groups(const uint16_t*, int, int) {}  // see codebooks.hpp
    KERNELS_INLINE Words word(size_t index) const { return load<Words>(words + index * 4 * kTileRows); }
    KERNELS_INLINE Floats half() const { return load_halves(scales); }
    // One of a run of fields that begins at a word, in the lowest bits. The later ones follow it.
    template <int kBits>
    KERNELS_INLINE Words field(int first, unsigned index) const {
        return word(first + index * kBits / 32) >> index * kBits % 32;
    }
    // Of 32 columns in four words, the first 16 are the low nibbles.
    KERNELS_INLINE Words nibbles(int first, int step) const {
        return word(first + step % 4) >> (step / 4 * 4) & kLowNibbles;
    }

    const char *words, *scales;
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

struct Q4_1 : Block<3, 32, 20> {
    using Block::Block;
    static constexpr int kLargest = 15;
    static constexpr bool kHasMinimum = true;
    KERNELS_INLINE Words quants(int, int step) const { return nibbles(1, step); }
    KERNELS_INLINE Floats scale(int) const { return low_halves(word(0)); }
    KERNELS_INLINE Floats minimum(int) const { return low_halves(word(0) >> 16); }
};

constexpr uint8_t kUnevenLevels[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

struct IQ4_NL : Block<20, 32, 18, 2> {
    using Block::Block;
    static constexpr int kLargest = 255, kOffset = 128;
    KERNELS_INLINE Words quants(int, int step) const { return look_up(kUnevenLevels, nibbles(0, step)); }
    KERNELS_INLINE Floats scale(int) const { return half(); }
};

// Word 0 has a factor and the two high bits of each group's multiple, and word 1 the rest of those.
struct IQ4_XS : Block<23, 256, 136> {
    using Block::Block;
    static constexpr int kLargest = 255, kOffset = 128;
    KERNELS_INLINE Words quants(int group, int step) const {
        return look_up(kUnevenLevels, nibbles(2 + 4 * group, step));
    }
    KERNELS_INLINE Floats scale(int group) const {
        return factor_ * to_floats(Ints((field<4>(1, group) & 15) | (word(0) >> (12 + 2 * group) & 48)) - 32);
    }

private:
    const Floats factor_ = low_halves(word(0));
};

// Floats of four bits, here doubled, and a byte for their shared exponent.
struct MXFP4 : Block<39, 32, 17, 1> {
    using Block::Block;
    static constexpr int kLargest = 24, kOffset = 12;
    KERNELS_INLINE Words quants(int, int step) const {
        static constexpr uint8_t kLevels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
        return look_up(kLevels, nibbles(0, step));
    }
    KERNELS_INLINE Floats scale(int) const {
        const Ints exponent = load_signed_bytes(scales) & 255;
        return Floats(max((exponent - 1) * (1 << 23), (exponent + 1) << 21));  // the two smallest are subnormal
    }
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

// Four groups of 16 columns share four words, at two bits each.
template <class Base, int kFirst>
struct TwoBits : Base {
    using Base::Base;
    static constexpr int kGroupColumns = 16;
    KERNELS_INLINE Words low_bits(int group, int step) const {
        return this->word(kFirst + group / 8 * 8 + group % 2 * 4 + step) >> (group & 6) & 3 * kEachByte;
    }
};

// A byte for each group has a multiple of each of the two factors in the last word.
struct Q2_K : TwoBits<Block<10, 256, 84>, 4> {
    using TwoBits::TwoBits;
    static constexpr int kLargest = 3;
    static constexpr bool kHasMinimum = true;
    KERNELS_INLINE Words quants(int group, int step) const { return low_bits(group, step); }
    KERNELS_INLINE Floats scale(int group) const { return multiple(0, group); }
    KERNELS_INLINE Floats minimum(int group) const { return multiple(1, group); }

private:
    KERNELS_INLINE Floats multiple(int kind, int group) const {
        return factors_[kind] * to_floats(Ints(field<4>(0, 2 * group + kind) & 15));
    }
    const Floats factors_[2] = {low_halves(word(20)), -low_halves(word(20) >> 16)};
};

// 8 words of the third bits come first. The last 3 have six bits for each group's scale.
struct Q3_K : TwoBits<Block<11, 256, 110>, 8> {
    using TwoBits::TwoBits;
    static constexpr int kLargest = 7, kOffset = 4;
    KERNELS_INLINE Words quants(int group, int step) const {
        return low_bits(group, step) | (word(group % 2 * 4 + step) >> group / 2 & kEachByte) << 2;
    }
    KERNELS_INLINE Floats scale(int group) const {
        const Words low = field<8>(24, group % 8) >> group / 8 * 4, high = field<8>(26, group % 4) >> group / 4 * 2;
        return half() * to_floats(Ints((low & 15) | (high & 3) << 4) - 32);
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
