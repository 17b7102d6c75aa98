// Catch2 cases with awkward names, for either major version.
#ifdef VERSION_2
#include <catch2/catch.hpp>
#else
#include <catch2/catch_test_macros.hpp>
#endif
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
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

static void overruns() { cuda("now memcheck.global_write"); }
static void stops() { cuda(); FAIL(); }
static const bool odd_ones_registered = [] {
  if (!getenv("ODD_CASES")) return false;
  puts("a banner");
  const auto add = [](void (*body)(), const char* name, const char* tags) {
    Catch::AutoReg(Catch::makeTestInvoker(body), CATCH_INTERNAL_LINEINFO, "", {name, tags});
  };
  add(overruns, "exclude:plain", "[odd]");
  add(more, "may fail, and passes", "[odd][!mayfail]");
  add(stops, "may fail, and fails", "[odd][!mayfail]");
  add(stops, "should fail", "[odd][!shouldfail]");
  add(more, "sum - float", "[odd]");
  add(more, "sum - float*", "[odd]");
#ifndef VERSION_2  // It refuses to run a program with two cases of one name.
  add(stops, "twin", "[.]");
  add(more, "twin", "[odd][first]");
  add(overruns, "twin", "[odd][second]");
  add(more, "TWIN", "[odd]");
  add(more, "*win", "[odd]");
#endif
  return true;
}();

static const bool talking_ones_registered = [] {
  if (!getenv("TALKING_CASES")) return false;
  const auto add = [](void (*body)(), const char* name) {
    Catch::AutoReg(Catch::makeTestInvoker(body), CATCH_INTERNAL_LINEINFO, "", {name, "[talks]"});
  };
  add([] { std::cout << "skip <sm_90"; }, "prints");
  add([] { WARN("skip <sm_90"); }, "warns");
  add([] { SECTION("skip <sm_90") { std::cout << "done"; } }, "runs");
  return true;
}();

static int throws() { throw std::runtime_error("no <kernel> image"); }
static const bool failing_ones_registered = [] {
  if (!getenv("FAILING_CASES")) return false;
  const auto add = [](void (*body)(), const char* name) {
    Catch::AutoReg(Catch::makeTestInvoker(body), CATCH_INTERNAL_LINEINFO, "", {name, "[why]"});
  };
#line 1 "kernels/sum.cu"
  add([] { const int sum = 5; CHECK(sum < 4); puts("later output"); CHECK(sum == 0); }, "differs");
  add([] { REQUIRE(throws() == 1); }, "throws in an assertion");
  add([] { FAIL("gave up"); }, "gives up");
  add([] { FAIL(); }, "says nothing");
#ifndef VERSION_2
  add([] { SKIP("needs sm_90"); }, "skips");
#endif
  return true;
}();
