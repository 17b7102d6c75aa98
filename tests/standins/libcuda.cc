// Stands in for the two calls of NVIDIA's driver by which a pytest process waits for the GPU.
// A test sets STANDIN_WAIT to the status that the wait is to return, or to "hangs".
#include <unistd.h>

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
