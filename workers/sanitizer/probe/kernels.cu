// The source of kernels.ptx, which `make` in this directory rebuilds.
// Each kernel is given a buffer of 128 uninitialized integers.

extern "C" __global__ void fill(int* out) {
  out[threadIdx.x] = threadIdx.x;
}

extern "C" __global__ void overrun(int* out) {
  out[threadIdx.x + 1] = threadIdx.x;
}

extern "C" __global__ void reverse(int* out) {
  __shared__ int tile[128];
  tile[threadIdx.x] = threadIdx.x;
  out[threadIdx.x] = tile[127 - threadIdx.x];
}

extern "C" __global__ void increment(int* values) {
  values[threadIdx.x] += 1;
}

extern "C" __global__ void diverge(int* out) {
  if (threadIdx.x < 32) {
    out[threadIdx.x] = 1;
    asm volatile("bar.sync 0; // the first warp");
  } else {
    asm volatile("bar.sync 0; // the others");
    out[threadIdx.x] = 2;
  }
}
