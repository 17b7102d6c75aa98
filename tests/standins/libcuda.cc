// Stands in for the calls of NVIDIA's driver by which pytest waits for a GPU, and a worker names it.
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
extern "C" int cuInit(unsigned) { return getenv("STANDIN_ORDERS") ? 0 : 100; }

extern "C" int cuDeviceGetUuid(char* uuid, int) {
  const std::string orders = getenv("STANDIN_ORDERS");
  const bool by_bus = std::string(getenv("CUDA_DEVICE_ORDER")) == "PCI_BUS_ID";
  const size_t first = by_bus ? orders.find(' ') + 1 : 0;
  const char digit = orders[first + atoi(getenv("CUDA_VISIBLE_DEVICES"))];
  std::fill_n(uuid, 16, (digit - '0') * 0x11);
  return 0;
}
