// Stands in for the calls of NVIDIA's driver by which pytest waits for a GPU, a worker names it,
// and `--vary streams` launches its empty kernels.
// A test sets STANDIN_WAIT to the status that the wait is to return, or to "hangs".
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

extern "C" int cuCtxGetCurrent(void** context) {
  *context = context;
  return 0;
}

extern "C" int cuCtxSynchronize() {
  const std::string wanted = getenv("STANDIN_WAIT") ? getenv("STANDIN_WAIT") : "0";
  unsetenv("STANDIN_WAIT");
  if (wanted == "hangs") pause();
  const char* cue = getenv("STANDIN_WAIT_CUE");
  dprintf(atoi(getenv("STANDIN_FD")), "%s\n", cue ? cue : "@cuda");
  unsetenv("STANDIN_WAIT_CUE");
  return std::stoi(wanted);
}

// STANDIN_ORDERS has the numbers of the GPUs as CUDA counts them: fastest first, and after a space
// in the order of the bus. Each digit of a GPU's UUID is its number.
extern "C" int cuInit(unsigned) { return getenv("STANDIN_ORDERS") || getenv("STANDIN_FD") ? 0 : 100; }

extern "C" int cuDeviceGetUuid(char* uuid, int) {
  const std::string orders = getenv("STANDIN_ORDERS");
  const bool by_bus = std::string(getenv("CUDA_DEVICE_ORDER")) == "PCI_BUS_ID";
  const size_t first = by_bus ? orders.find(' ') + 1 : 0;
  const char digit = orders[first + atoi(getenv("CUDA_VISIBLE_DEVICES"))];
  std::fill_n(uuid, 16, (digit - '0') * 0x11);
  return 0;
}

extern "C" int cuDevicePrimaryCtxRetain(void**, int) { return 0; }
extern "C" int cuCtxSetCurrent(void*) { return 0; }
extern "C" int cuModuleLoadData(void**, const void*) { return 0; }

extern "C" int cuModuleGetFunction(std::string** function, void*, const char* name) {
  *function = new std::string(name);
  return 0;
}

// The default stream is printed as an address like any other. With STANDIN_ONE_STREAM, all are.
extern "C" int cuLaunchKernel(std::string* function, unsigned, unsigned, unsigned, unsigned,
                              unsigned, unsigned, unsigned, size_t stream, void**, void**) {
  if (stream < 2 || getenv("STANDIN_ONE_STREAM")) stream = 0xdef0;
  dprintf(atoi(getenv("STANDIN_FD")), "@cuda on %#zx %s\n", stream, function->c_str());
  return 0;
}
