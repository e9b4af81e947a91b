"""CUDA C++ for the tests with a GPU and for those without."""

import numpy as np

SOURCE = r"""
struct Mixed { char tag; double weight; short count; };
struct alignas(16) Wide { float items[4]; };
struct Large { int items[300]; };

extern "C" {
__global__ void add(long long* a, long long amount, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) a[i] += amount;
}

__global__ void every_kind(
    double* out, bool flag, signed char i8, unsigned short u16, int i32, unsigned char u8,
    long long i64, float f32, unsigned long long u64, unsigned short half, double f64,
    float2 c64, short i16, double2 c128, unsigned u32, Mixed mixed, Wide wide, Large large,
    const int* nothing
) {
    double all[] = {
        (double)flag, (double)i8, (double)u16, (double)i32, (double)u8, (double)i64, f32,
        (double)(u64 >> 60), (double)half, f64, c64.y, (double)i16, c128.x, (double)u32,
        mixed.tag + mixed.weight * mixed.count, wide.items[3], (double)large.items[299],
        (double)(nothing == nullptr),
    };
    for (int i = 0; i < 18; i++) out[i] = all[i];
}

__global__ void every_scalar(
    double* out, bool flag, signed char i8, unsigned short u16, int i32, unsigned char u8,
    long long i64, float f32, unsigned long long u64, unsigned short half, double f64,
    float2 c64, short i16, double2 c128, unsigned u32
) {
    double all[] = {
        (double)flag, (double)i8, (double)u16, (double)i32, (double)u8, (double)i64, f32,
        (double)(u64 >> 60), (double)half, f64, c64.y, (double)i16, c128.x, (double)u32,
    };
    for (int i = 0; i < 14; i++) out[i] = all[i];
}

__global__ void gather(int* target, const int* source, long long step, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) target[i] = source[i * step];
}

__global__ void reverse_in_shared(int* a, int n) {
    extern __shared__ int shared[];
    for (int i = threadIdx.x; i < n; i += blockDim.x) shared[i] = a[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) a[i] = shared[n - 1 - i];
}

__global__ void fill_2d(long long* a, int n) {
    int row = blockIdx.x * blockDim.x + threadIdx.x, column = blockIdx.y * blockDim.y + threadIdx.y;
    a[row * n + column] = 1;
}

__global__ void any_block(long long* a, int n) {
    int rank = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    int i = blockIdx.x * blockDim.x * blockDim.y * blockDim.z + rank;
    if (i < n) a[i] = 1;
}

__global__ void nothing() {}

#if __CUDA_ARCH__ >= 900
__global__ void __cluster_dims__(2, 1, 1) in_pairs(int* a) { a[blockIdx.x] = 1; }
#endif
}
"""

MIXED = np.dtype([("tag", "i1"), ("weight", "f8"), ("count", "i2")], align=True)


def numbers():
    """The arguments of `every_scalar` after the first."""
    return (
        np.True_,
        np.int8(-3),
        np.uint16(60000),
        np.int32(-7),
        np.uint8(200),
        np.int64(-(2**50)),
        np.float32(0.25),
        np.uint64(2**63 + 5),
        np.float16(1.5),
        np.float64(1e300),
        np.complex64(1 + 2j),
        np.int16(-300),
        np.complex128(3 + 4j),
        np.uint32(2**32 - 1),
    )


def scalars():
    """The arguments of `every_kind` after the first."""
    return (
        *numbers(),
        np.array([(1, 1.5, 3)], MIXED)[0],
        np.array([((1, 2, 3, 4),)], [("items", "f4", 4)])[0],
        np.array([(range(300),)], [("items", "i4", 300)])[0],
        None,
    )


EXPECTED = [1, -3, 60000, -7, 200, -(2**50), 0.25, 8, 0x3E00, 1e300, 2, -300, 3, 2**32 - 1]
EXPECTED += [5.5, 4, 299, 1]
