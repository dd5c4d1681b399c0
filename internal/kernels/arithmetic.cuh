// The element types and operators of package reduceops, bit for bit. Compile with -ffp-contract=off.
#pragma once
#include "platform.cuh"

// An element type lies in memory as Stored and is combined as Wide.
template <class T> struct Plain {
    using Stored = T;
    using Wide = T;
    static DEVICE T widen(T x) { return x; }
    static DEVICE T narrow(T x) { return x; }
};

// Aligned as one part is, like Go's complex types and unlike CUDA's.
template <class F> struct Complex {
    F re, im;
};

// The value fills the first bytes of its word, and the rest is padding.
template <class Element> struct Located {
    u64 word;
    i64 index;
    DEVICE typename Element::Wide value() const { return Element::widen(bitsAs<typename Element::Stored>(word)); }
};

// Named as reduceops.Type prints them.
namespace element {

using boolean = Plain<u8>;
using int8 = Plain<signed char>;
using int16 = Plain<short>;
using int32 = Plain<int>;
using int64 = Plain<i64>;
using uint8 = Plain<u8>;
using uint16 = Plain<u16>;
using uint32 = Plain<u32>;
using uint64 = Plain<u64>;
using float32 = Plain<float>;
using float64 = Plain<double>;
using complex64 = Plain<Complex<float>>;
using complex128 = Plain<Complex<double>>;
template <class Element> using loc = Plain<Located<Element>>;

struct float16 {
    using Stored = u16;
    using Wide = float;
    static DEVICE float widen(u16 x) { return bitsAs<_Float16>(x); }
    static DEVICE u16 narrow(float x) { return bitsAs<u16>(_Float16(x)); }
};

struct bfloat16 {
    using Stored = u16;
    using Wide = float;
    static DEVICE float widen(u16 x) { return bitsAs<float>(u32(x) << 16); }
    static DEVICE u16 narrow(float x) {
        u32 bits = bitsAs<u32>(x);
        // The carry that rounds to nearest even would turn some NaNs into numbers.
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

} // namespace element

template <class T> constexpr bool isFloat = __is_same(T, float) || __is_same(T, double);

template <class T> DEVICE bool isNegative(T x) {
    if constexpr (sizeof(T) == 4) return bitsAs<int>(x) < 0;
    else return bitsAs<i64>(x) < 0;
}

// Whether a is strictly the better for Min, or for Max: NaN beats any number, and -0 is below +0.
template <bool max, class T> DEVICE bool beats(T a, T b) {
    T low = max ? b : a, high = max ? a : b;
    if constexpr (isFloat<T>)
        return (low < high) | ((a != a) & (b == b)) | ((a == b) & isNegative(low) & !isNegative(high));
    else return low < high;
}

// An operator folds operands with apply, and then finishes the result.
struct Operator {
    template <class T> static DEVICE T finish(T x, u64 /* operands */) { return x; }
};

// Integers are added and multiplied unsigned, which wraps where signed overflow is undefined.
struct Sum : Operator {
    template <class T> static DEVICE T apply(T a, T b) {
        if constexpr (isFloat<T>) return a + b;
        else return T(u64(a) + u64(b));
    }
    template <class F> static DEVICE Complex<F> apply(Complex<F> a, Complex<F> b) { return {a.re + b.re, a.im + b.im}; }
};

struct Prod : Operator {
    template <class T> static DEVICE T apply(T a, T b) {
        if constexpr (isFloat<T>) return a * b;
        else return T(u64(a) * u64(b));
    }
    template <class F> static DEVICE Complex<F> apply(Complex<F> a, Complex<F> b) {
        return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
    }
};

struct Avg : Sum {
    template <class F> static DEVICE F finish(F sum, u64 operands) { return sum / F(operands); }
    template <class F> static DEVICE Complex<F> finish(Complex<F> sum, u64 operands) {
        return {sum.re / F(operands), sum.im / F(operands)};
    }
};

template <bool max> struct Extreme : Operator {
    template <class T> static DEVICE T apply(T a, T b) { return beats<max>(b, a) ? b : a; }
    template <class E> static DEVICE Located<E> apply(Located<E> a, Located<E> b) {
        bool takeB = beats<max>(b.value(), a.value()) | (!beats<max>(a.value(), b.value()) & (b.index < a.index));
        return {takeB ? b.word : a.word, takeB ? b.index : a.index};
    }
};
using Min = Extreme<false>;
using Max = Extreme<true>;
using MinLoc = Min;
using MaxLoc = Max;

struct And : Operator {
    template <class T> static DEVICE T apply(T a, T b) { return a & b; }
};
struct Or : Operator {
    template <class T> static DEVICE T apply(T a, T b) { return a | b; }
};
struct Xor : Operator {
    template <class T> static DEVICE T apply(T a, T b) { return a ^ b; }
};
