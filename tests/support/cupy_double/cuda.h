// What CUDA C gives the generated kernels, for g++. It includes nothing, which keeps compiling quick.
struct Index { unsigned x; };
extern "C" Index blockIdx, threadIdx;
extern "C" void __syncthreads();

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))

namespace math {
#define ONE(name) \
    static inline float name(float x) { return __builtin_##name##f(x); } \
    static inline double name(double x) { return __builtin_##name(x); }
#define TWO(name) \
    static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    static inline double name(double x, double y) { return __builtin_##name(x, y); }
ONE(fabs) ONE(sqrt) ONE(exp) ONE(expm1) ONE(log) ONE(log1p) ONE(erf) ONE(floor) ONE(ceil) ONE(rint)
ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(atan)
ONE(sinh) ONE(cosh) ONE(tanh) ONE(asinh) ONE(acosh) ONE(atanh)
TWO(pow) TWO(fmod)
static inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
static inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
}
using namespace math;

// A launch is given the address of each argument, and only the kernel knows their types.
struct Argument {
    void* address;
    template <typename T> operator T() const { return *(T*)address; }
};
