// A real GoogleTest program whose cases come from the file PROGRAM.tests, one to a line:
//   Suite.Case<TAB>step<TAB>step...
// A step is fail, skip, segv, exit, "exit CODE", hang, "sleep MS", "sh COMMAND" (fails if that does),
// "atexit segv", or a cue for the stand-in sanitizer. A case named Suite.SetUp is not registered:
// its steps run when that suite is set up. "skip REASON" gives a reason. skip-unprepared and
// fail-unprepared end the case unless the step prepare has run in its process.
// If $STANDIN_MPI is the path of MPICH's library, it is an MPI program. "rank 1 STEP" is then a step
// for that rank alone, "barrier" waits for all ranks, and "abort" is MPI_Abort.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <map>
#include <sstream>

using Steps = std::vector<std::string>;
static std::map<std::string, Steps> set_ups;
static bool prepared;

static void* mpi;
static int rank;
static const int WORLD = 0x44000000;

template <class... Arguments>
static void call_mpi(const char* name, Arguments... arguments) {
  if (mpi) reinterpret_cast<int (*)(Arguments...)>(dlsym(mpi, name))(arguments...);
}

// A killed rank would leave these files behind. Their names come from the launcher's process id,
// so a later job could find one, and would then fail to start.
static void unlink_shared_memory() {
  std::ifstream maps("/proc/self/maps");
  for (std::string word; maps >> word;)
    if (word.rfind("/dev/shm/mpich_", 0) == 0) unlink(word.c_str());
}

static void follow(const Steps& steps) {
  for (std::string step : steps) {
    if (step.rfind("rank ", 0) == 0) {
      if (step[5] - '0' != rank) continue;
      step = step.substr(7);
    }
    if (step == "fail") ADD_FAILURE();
    else if (step == "barrier") call_mpi("MPI_Barrier", WORLD);
    else if (step == "abort") call_mpi("MPI_Abort", WORLD, 5);
    else if (step == "skip") GTEST_SKIP();
    else if (step.rfind("skip ", 0) == 0) GTEST_SKIP() << step.substr(5);
    else if (step == "prepare") prepared = true;
    else if (step == "skip-unprepared") { if (!prepared) GTEST_SKIP(); }
    else if (step == "fail-unprepared") { ASSERT_TRUE(prepared); }
    else if (step == "segv") raise(SIGSEGV);
    else if (step == "exit") exit(0);
    else if (step.rfind("exit ", 0) == 0) exit(std::stoi(step.substr(5)));
    else if (step == "hang") pause();
    else if (step == "atexit segv") atexit([] { raise(SIGSEGV); });
    else if (step.rfind("sleep ", 0) == 0) usleep(1000 * std::stoi(step.substr(6)));
    else if (step.rfind("sh ", 0) == 0) EXPECT_EQ(system(step.c_str() + 3), 0);
    else printf("%s\n", step.c_str());
    fflush(stdout);
  }
}

struct Scripted : testing::Test {
  Steps steps;
  explicit Scripted(Steps steps) : steps(steps) {}
  static void SetUpTestSuite() {
    follow(set_ups[testing::UnitTest::GetInstance()->current_test_suite()->name()]);
  }
  void TestBody() override { follow(steps); }
};

int main(int argc, char** argv) {
  std::ifstream script(std::string(argv[0]) + ".tests");
  if (!script) return fprintf(stderr, "no script\n"), 9;
  for (std::string line; std::getline(script, line);) {
    std::istringstream fields(line);
    std::string suite, name;
    std::getline(fields, suite, '.');
    std::getline(fields, name, '\t');
    Steps steps;
    for (std::string step; std::getline(fields, step, '\t');) steps.push_back(step);
    if (name == "SetUp") set_ups[suite] = steps;
    else testing::RegisterTest(suite.c_str(), name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
                               [steps]() -> Scripted* { return new Scripted(steps); });
  }
  testing::InitGoogleTest(&argc, argv);
  if (getenv("STANDIN_MPI")) mpi = dlopen(getenv("STANDIN_MPI"), RTLD_NOW | RTLD_GLOBAL);
  call_mpi("MPI_Init", &argc, &argv);
  if (mpi) unlink_shared_memory();
  call_mpi("MPI_Comm_rank", WORLD, &rank);
  const int status = RUN_ALL_TESTS();
  call_mpi("MPI_Finalize");
  return status;
}
