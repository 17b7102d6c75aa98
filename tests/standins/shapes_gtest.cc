// Every shape of GoogleTest case.
#include <gtest/gtest.h>

static void cuda(const char* cue = "") { printf("unfinished line@cuda %s\n", cue); }

TEST(Plain, Passes) { cuda(); }
TEST(Plain, DISABLED_Fails) { FAIL(); }
TEST(Plain, Skips) { GTEST_SKIP(); }
TEST(PlainDeathTest, Aborts) { EXPECT_DEATH(abort(), ""); }

struct Names {
  template <typename T>
  static std::string GetName(int index) { return index ? "std::pair<int, a-b*>" : "unsigned int"; }
};
template <typename T>
struct Typed : testing::Test {};
using Types = testing::Types<char, float>;
TYPED_TEST_SUITE(Typed, Types, Names);
TYPED_TEST(Typed, Passes) { cuda(); }

struct Sized : testing::TestWithParam<int> {};
TEST_P(Sized, Overruns) {
  cuda(GetParam() == 2 ? "now memcheck.global_write" : "");
  EXPECT_NE(GetParam(), 2);
}
INSTANTIATE_TEST_SUITE_P(Small, Sized, testing::Values(1, 2));
