#pragma once
#include <cuda_runtime.h>
#include <gtest/gtest.h>

constexpr int kCount = 128;

// `zeroed` is initialized and `raw` is not.
struct Buffers : testing::Test {
  int* zeroed = nullptr;
  int* raw = nullptr;

  void SetUp() override {
    ASSERT_EQ(cudaMalloc(&zeroed, kCount * sizeof(int)), cudaSuccess);
    ASSERT_EQ(cudaMalloc(&raw, kCount * sizeof(int)), cudaSuccess);
    ASSERT_EQ(cudaMemset(zeroed, 0, kCount * sizeof(int)), cudaSuccess);
  }

  void TearDown() override {
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    cudaFree(zeroed);
    cudaFree(raw);
  }
};

static __global__ void count_up(int* out) { out[threadIdx.x] = threadIdx.x; }
