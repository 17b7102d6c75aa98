// The GPU benchmarks' GoogleTest suites. WORKLOAD names one, and CASES is its number of tests.
// Sizes vary from test to test by a factor of 3.
#include <gtest/gtest.h>
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <cmath>
#include <map>

static int size_of(int index, int usual) { return usual / 2 + int(index * 2654435761u % usual); }

__global__ void square(float* values, int count) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) values[index] = float(index) * index;
}

static float last_square(int count) {
  float *values, last = 0;
  EXPECT_EQ(cudaMalloc(&values, count * sizeof(float)), cudaSuccess);
  square<<<(count + 127) / 128, 128>>>(values, count);
  EXPECT_EQ(cudaMemcpy(&last, values + count - 1, sizeof last, cudaMemcpyDeviceToHost), cudaSuccess);
  cudaFree(values);
  return last;
}

static void small(int index) {
  int count = size_of(index, 256);
  EXPECT_EQ(last_square(count), float(count - 1) * (count - 1));
}

static void launch_bound(int index) {
  int count = size_of(index, 1000);
  thrust::device_vector<int> values(count);
  thrust::sequence(values.begin(), values.end());
  EXPECT_EQ(thrust::reduce(values.begin(), values.end()), count * (count - 1) / 2);
}

static void host_bound(int index) {
  double reference = 0;
  for (int step = size_of(index, 30000000); step > 0; --step) reference += std::sin(step * 1e-9);
  EXPECT_GT(reference, 0);
  small(index);
}

static void racecheck(int index) {
  int count = size_of(index, 6000);
  thrust::device_vector<int> values(count);
  thrust::sequence(values.begin(), values.end(), count, -1);
  thrust::sort(values.begin(), values.end());
  EXPECT_EQ(values.front(), 1);
}

struct Case : testing::Test {
  void (*body)(int);
  int index;
  Case(void (*body)(int), int index) : body(body), index(index) {}
  void TestBody() override { body(index); }
};

int main(int argc, char** argv) {
  const std::map<std::string, void (*)(int)> bodies = {
      {"small", small}, {"launch-bound", launch_bound}, {"host-bound", host_bound}, {"racecheck", racecheck}};
  auto body = bodies.at(getenv("WORKLOAD"));
  for (int index = 0, cases = atoi(getenv("CASES")); index < cases; ++index) {
    testing::RegisterTest("Work", ("Case" + std::to_string(index)).c_str(), nullptr, nullptr, __FILE__,
                          __LINE__, [=]() -> Case* { return new Case(body, index); });
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
