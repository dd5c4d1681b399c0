// The kernels behind driver.Stream. Each takes one struct, whose Go twin is in args.go, and strides
// over the grid, so any grid gives the same result.
#pragma once
#include "arithmetic.cuh"

constexpr int maxOperands = 32;

// An operand maps a byte offset to an address.
struct Contiguous {
    u64 ptr;
    DEVICE u64 address(u64 offset) const { return ptr + offset; }
};

struct View {
    u64 ptr, width, stride, skip;
    DEVICE u64 address(u64 offset) const {
        if (width == 0) return ptr + offset;
        u64 row = (skip + offset) / width;
        return ptr + row * (stride - width) + skip + offset;
    }
};

// Of the n elements, those from head on fill `vectors` aligned vectors in every operand.
template <class Operand> struct CombineArgs {
    u64 n, head, vectors;
    u32 srcCount, dstCount;
    Operand srcs[maxOperands], dsts[maxOperands];
};

// Reduces one Word, a vector or an element, at the same offset of every operand. It reads all inputs
// before it writes, so an output may be an input. Loads are issued `batch` at a time, which overlaps
// their latencies: each may be a trip to another GPU.
template <class Element, class Op, class Word, int batch, class Args>
DEVICE void combineWord(const Args &args, u64 offset) {
    constexpr int lanes = sizeof(Word) / sizeof(typename Element::Stored);
    struct Lanes {
        typename Element::Stored lane[lanes];
    };
    typename Element::Wide acc[lanes];

    Lanes first = bitsAs<Lanes>(Word(at<Word>(args.srcs[0].address(offset))));
    UNROLL for (int l = 0; l < lanes; l++) acc[l] = Element::widen(first.lane[l]);

    NO_UNROLL for (u32 k = 1; k < args.srcCount; k += batch) {
        Word words[batch] = {};
        UNROLL for (int b = 0; b < batch; b++) {
            if (k + b < args.srcCount) words[b] = at<Word>(args.srcs[k + b].address(offset));
        }
        UNROLL for (int b = 0; b < batch; b++) {
            if (k + b >= args.srcCount) break;
            Lanes next = bitsAs<Lanes>(words[b]);
            UNROLL for (int l = 0; l < lanes; l++) acc[l] = Op::apply(acc[l], Element::widen(next.lane[l]));
        }
    }

    Lanes result;
    UNROLL for (int l = 0; l < lanes; l++) result.lane[l] = Element::narrow(Op::finish(acc[l], args.srcCount));
    Word word = bitsAs<Word>(result);
    NO_UNROLL for (u32 k = 0; k < args.dstCount; k++) store(args.dsts[k].address(offset), word);
}

template <class Element, class Op, int batch, class Args> DEVICE void combine(const Args &args) {
    using Stored = typename Element::Stored;
    NO_UNROLL for (u64 v = threadIndex(); v < args.vectors; v += threadCount()) {
        combineWord<Element, Op, Vector, batch>(args, args.head * sizeof(Stored) + v * sizeof(Vector));
    }
    u64 inVectors = args.vectors * (sizeof(Vector) / sizeof(Stored));
    NO_UNROLL for (u64 i = threadIndex(); i < args.n - inVectors; i += threadCount()) {
        combineWord<Element, Op, Stored, batch>(args, (i < args.head ? i : i + inVectors) * sizeof(Stored));
    }
}

struct AccumulateArgs {
    View dst;
    u64 src, targets, starts, members, groups;
};

DEVICE u64 indexAt(u64 table, u64 i) { return at<u32>(table + i * sizeof(u32)); }

// One thread folds a whole group, which keeps its order.
template <class Element, class Op> DEVICE void accumulate(const AccumulateArgs &args) {
    using Stored = typename Element::Stored;
    NO_UNROLL for (u64 g = threadIndex(); g < args.groups; g += threadCount()) {
        Stored &target = at<Stored>(args.dst.address(indexAt(args.targets, g) * sizeof(Stored)));
        u64 start = indexAt(args.starts, g), end = indexAt(args.starts, g + 1);
        auto acc = Element::widen(target);
        NO_UNROLL for (u64 k = start; k < end; k++) {
            acc = Op::apply(acc, Element::widen(at<Stored>(args.src + indexAt(args.members, k) * sizeof(Stored))));
        }
        target = Element::narrow(Op::finish(acc, end - start + 1));
    }
}

struct PermuteArgs {
    View dst, src;
    u64 dstIndex, srcIndex, wordsPerElement, words;
};

template <class Word> DEVICE void permute(const PermuteArgs &args) {
    u64 per = args.wordsPerElement;
    NO_UNROLL for (u64 w = threadIndex(); w < args.words; w += threadCount()) {
        u64 i = per == 1 ? w : w / per, within = w - i * per;
        u64 to = args.dstIndex ? indexAt(args.dstIndex, i) : i;
        u64 from = args.srcIndex ? indexAt(args.srcIndex, i) : i;
        at<Word>(args.dst.address((to * per + within) * sizeof(Word))) =
            at<Word>(args.src.address((from * per + within) * sizeof(Word)));
    }
}

#define REDUCTION(name, Element, Op)                                             \
    KERNEL(combine_##name, CombineArgs<Contiguous>, combine<Element, Op, 4>)     \
    KERNEL(combine_views_##name, CombineArgs<View>, combine<Element, Op, 1>)     \
    KERNEL(accumulate_##name, AccumulateArgs, accumulate<Element, Op>)

#define PERMUTATIONS                                 \
    KERNEL(permute_1, PermuteArgs, permute<u8>)      \
    KERNEL(permute_2, PermuteArgs, permute<u16>)     \
    KERNEL(permute_4, PermuteArgs, permute<u32>)     \
    KERNEL(permute_8, PermuteArgs, permute<u64>)     \
    KERNEL(permute_16, PermuteArgs, permute<Vector>)
