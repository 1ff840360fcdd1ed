# The core's own tests, with ranks as threads. `make test-native` runs them under each sanitizer.
cmake_minimum_required(VERSION 3.18)
project(shm_tests LANGUAGES CXX)

add_subdirectory(../../backends/commbackend_shm/csrc core)
add_executable(shm_tests collectives.cpp failures.cpp harness.cpp kernels.cpp queue.cpp
  resources.cpp transfers.cpp)
set_target_properties(shm_tests PROPERTIES UNITY_BUILD ON)
target_compile_options(shm_tests PRIVATE -Wall -Wextra -ffp-contract=off)
target_link_libraries(shm_tests PRIVATE core)

# UCX comes from the wheel that this Python has, so it is left out of a cross build.
if(Python_EXECUTABLE AND NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(../../backends/commbackend_shm/csrc/ucx ucx)
  add_subdirectory(../../backends/commbackend_shm/csrc/hybrid hybrid)
  target_sources(shm_tests PRIVATE ucx.cpp hybrid.cpp)
  set_source_files_properties(ucx.cpp hybrid.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
    COMPILE_DEFINITIONS UCX_LIBRARY="${CMAKE_CURRENT_BINARY_DIR}/ucx/libucx/libcommbackend_ucp.so")
  target_link_libraries(shm_tests PRIVATE core_hybrid)
endif()
