cmake_minimum_required(VERSION 3.24)
project(planted LANGUAGES CXX CUDA)

set(CMAKE_CUDA_STANDARD 17)
find_package(GTest REQUIRED)
include(GoogleTest)
enable_testing()

foreach(name defects_test hostile_test)
  add_executable(${name} ${name}.cu)
  target_link_libraries(${name} PRIVATE GTest::gtest_main)
  # -lineinfo gives device frames a file and line, and -g does the same for host frames.
  target_compile_options(${name} PRIVATE -lineinfo -g)
  gtest_discover_tests(${name})
endforeach()
