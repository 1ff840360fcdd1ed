# The core's own tests, with ranks as threads. `make test-native` runs them under each sanitizer.
cmake_minimum_required(VERSION 3.18)
project(shm_tests LANGUAGES CXX)

add_subdirectory(../../backends/commbackend_shm/csrc core)
add_executable(shm_tests collectives.cpp failures.cpp harness.cpp kernels.cpp queue.cpp
  resources.cpp transfers.cpp)
set_target_properties(shm_tests PROPERTIES UNITY_BUILD ON)
target_compile_options(shm_tests PRIVATE -Wall -Wextra -ffp-contract=off)
target_link_libraries(shm_tests PRIVATE shm_core)
