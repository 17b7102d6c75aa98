// Catch2 cases with awkward names, for either major version.
#ifdef VERSION_2
#define CATCH_CONFIG_MAIN
#include <catch2/catch.hpp>
#else
#include <catch2/catch_test_macros.hpp>
#endif
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string>

static void cuda(std::string cue = "") {
  cue = "@cuda " + cue + "\n";
  REQUIRE(write(1, cue.data(), cue.size()) > 0);
}

TEST_CASE("plain", "[fast]") { cuda(); }
TEST_CASE("overruns, with [brackets] & \"quotes\" <too>") { cuda("now memcheck.global_write"); }
TEST_CASE("#starts with a hash") { cuda(); }
TEST_CASE("has sections", "[fast]") {
  SECTION("one") { cuda(); }
  SECTION("two") { cuda("leak from_a_section"); }
}
TEST_CASE("crashes") { cuda(); raise(SIGSEGV); }
TEST_CASE("fails") { cuda(); FAIL(); }
TEST_CASE("is hidden", "[.]") { FAIL(); }

static void more() { cuda(); }
static const bool registered = [] {
  for (int n = getenv("MORE_CASES") ? atoi(getenv("MORE_CASES")) : 0; n > 0; --n) {
    const auto* name = new std::string("more " + std::to_string(n));
    Catch::AutoReg(Catch::makeTestInvoker(more), CATCH_INTERNAL_LINEINFO, "", {*name, "[more]"});
  }
  return true;
}();
