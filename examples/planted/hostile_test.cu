// Tests that mislead or damage the process that they share. Each must cost that test alone.
// One of them hangs, so sweep this suite with a short --timeout.
#include <unistd.h>

#include <csignal>

#include "buffers.cuh"

__global__ void late_overrun(int* out, int count) {
  for (long long start = clock64(); clock64() - start < 200000000;) {}
  out[count] = 1;  // planted: memcheck invalid-access Unawaited.Overruns
}

__global__ void late_race(int* out) {
  __shared__ int tile[kCount];
  for (long long start = clock64(); clock64() - start < 200000000;) {}
  tile[threadIdx.x] = threadIdx.x;  // planted: racecheck race Unawaited.Races
  out[threadIdx.x] = tile[kCount - 1 - threadIdx.x];
}

__global__ void store_through(int* pointer) {
  *pointer = 1;  // planted: memcheck invalid-access Buffers.Faults
}

__global__ void store_unchecked(int* pointer) {
  *pointer = 2;  // planted: memcheck invalid-access Careless.FaultsAndPasses
}

__global__ void rotate(int* out) {
  __shared__ int tile[kCount];
  tile[threadIdx.x] = threadIdx.x;  // planted: racecheck race Buffers.RacesAfterTheFault
  out[threadIdx.x] = tile[(threadIdx.x + 64) % kCount];
}

__global__ void rotate_unchecked(int* out) {
  __shared__ int tile[kCount];
  tile[threadIdx.x] = threadIdx.x;  // planted: racecheck race Careless.RacesAndPasses
  out[threadIdx.x] = tile[(threadIdx.x + 64) % kCount];
}

__global__ void read_before_hang(int* values) {
  values[0] += 1;  // planted: initcheck uninitialized-read Buffers.Hangs
}

__global__ void everyone_overruns(int* out, int count) {
  out[count] = threadIdx.x;  // planted: memcheck invalid-access Buffers.Floods
}

int* const kWild = reinterpret_cast<int*>(0x7000dead0000);

// Static storage, so that these tests have nothing to free and no reason to wait for the GPU.
__device__ int table[kCount];
static int* table_address() {
  void* address = nullptr;
  cudaGetSymbolAddress(&address, table);
  return static_cast<int*>(address);
}

TEST(Unawaited, Overruns) { late_overrun<<<1, 1>>>(table_address(), kCount); }
TEST(Unawaited, WaitsAfterTheOverrun) { EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess); }
TEST(Unawaited, Races) { late_race<<<1, kCount>>>(table_address()); }
TEST(Unawaited, WaitsAfterTheRace) { EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess); }

TEST(Careless, FaultsAndPasses) {
  store_unchecked<<<1, 1>>>(kWild);
  cudaDeviceSynchronize();
}

TEST(Careless, RacesAndPasses) {
  rotate_unchecked<<<1, kCount>>>(table_address());
  cudaDeviceSynchronize();
}

TEST_F(Buffers, LeaksBeforeTheFault) {
  void* scratch;
  cudaMalloc(&scratch, 256);  // planted: memcheck leak Buffers.LeaksBeforeTheFault
  cudaMemset(scratch, 0, 256);
}

TEST_F(Buffers, Faults) { store_through<<<1, 1>>>(kWild); }
TEST_F(Buffers, RacesAfterTheFault) { rotate<<<1, kCount>>>(raw); }

TEST_F(Buffers, Hangs) {
  read_before_hang<<<1, 1>>>(raw);
  cudaDeviceSynchronize();
  for (;;) pause();
}

TEST_F(Buffers, CountsAfterTheHang) { count_up<<<1, kCount>>>(raw); }
TEST_F(Buffers, Segfaults) { raise(SIGSEGV); }
TEST_F(Buffers, CountsAfterTheSegfault) { count_up<<<1, kCount>>>(raw); }
TEST_F(Buffers, Floods) { everyone_overruns<<<4096, 256>>>(raw, kCount); }
TEST_F(Buffers, CountsAfterTheFlood) { count_up<<<1, kCount>>>(raw); }
