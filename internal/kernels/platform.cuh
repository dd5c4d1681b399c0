// All that differs between the GPU and the host, where the stand-in for libcuda runs these kernels.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The widest access that a thread can make.
using Vector = u32 __attribute__((vector_size(16)));

#ifdef __CUDA_ARCH__

#define DEVICE __attribute__((device, always_inline)) inline
#define KERNEL(name, Args, ...) \
    extern "C" __attribute__((global)) void name(const Args args) { __VA_ARGS__(args); }
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("nounroll")

DEVICE u64 threadIndex() {
    return u64(u32(__nvvm_read_ptx_sreg_ctaid_x())) * u32(__nvvm_read_ptx_sreg_ntid_x()) + u32(__nvvm_read_ptx_sreg_tid_x());
}

DEVICE u64 threadCount() { return u64(u32(__nvvm_read_ptx_sreg_nctaid_x())) * u32(__nvvm_read_ptx_sreg_ntid_x()); }

// Address space 1 is global memory. Saying so gives ld.global in place of a generic load.
template <class T> DEVICE T &at(u64 address) { return *(T *)(void *)(__attribute__((address_space(1))) void *)address; }

// The compiler would split a vector that was put together from bytes into four stores.
DEVICE void store(u64 address, Vector v) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3])
                 : "memory");
}

#else

#define DEVICE inline
#define KERNEL(name, Args, ...) \
    extern "C" void name(void **params) { __VA_ARGS__(*static_cast<const Args *>(params[0])); }
#define UNROLL
#define NO_UNROLL

struct HostThread {
    u64 index, count;
    bool misaligned;
};
extern thread_local HostThread hostThread;

inline u64 threadIndex() { return hostThread.index; }
inline u64 threadCount() { return hostThread.count; }

// A GPU faults on an access that is not aligned, so the host notes it.
template <class T> T &at(u64 address) {
    static T discarded;
    if (address % alignof(T) == 0) return *reinterpret_cast<T *>(address);
    hostThread.misaligned = true;
    return discarded;
}

#endif

template <class T> DEVICE void store(u64 address, T value) { at<T>(address) = value; }

// Reads the first bytes of from as a To.
template <class To, class From> DEVICE To bitsAs(const From &from) {
    static_assert(sizeof(To) <= sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}
