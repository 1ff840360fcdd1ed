# What one core can measure of a group of many ranks. run.sh builds and runs these.
cmake_minimum_required(VERSION 3.18)
project(shm_benchmarks LANGUAGES CXX)

set(core ${CMAKE_CURRENT_SOURCE_DIR}/../../backends/commbackend_shm/csrc)
add_subdirectory(${core} core)

foreach(name kernels share)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE core)
endforeach()

# EARLIER is another revision's csrc. Its kernels get the flags of today's, and names of their own.
if(EARLIER)
  file(GLOB_RECURSE source ${EARLIER}/kernels.cpp)
  foreach(level baseline avx2 avx512)
    if(TARGET kernels_${level})
      get_target_property(options kernels_${level} COMPILE_OPTIONS)
      add_library(earlier_${level} OBJECT ${source})
      target_compile_features(earlier_${level} PRIVATE cxx_std_20)
      target_compile_options(earlier_${level} PRIVATE ${options})
      target_compile_definitions(earlier_${level} PRIVATE
        KERNELS_NAME=${level}_kernels ${level}_kernels=earlier_${level}_kernels)
      target_include_directories(earlier_${level} PRIVATE ${EARLIER})
      target_link_libraries(kernels PRIVATE earlier_${level})
    endif()
  endforeach()
endif()

# The core again, with a call before each load, which lines.cpp answers itself.
file(GLOB_RECURSE sources ${core}/base/*.cpp ${core}/kernels/*.cpp ${core}/calls/*.cpp
  ${core}/shm/*.cpp)
add_library(counted_core OBJECT ${sources})
set_target_properties(counted_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(${core}/kernels/kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_features(counted_core PUBLIC cxx_std_20)
target_include_directories(counted_core PUBLIC ${core})
target_compile_definitions(counted_core PRIVATE KERNELS_NAME=baseline_kernels)
target_compile_options(counted_core PRIVATE -O1 -fsanitize=kernel-address --param=asan-stack=0
  --param=asan-globals=0 --param=asan-instrumentation-with-call-threshold=0)
add_executable(lines lines.cpp)
target_link_options(lines PRIVATE -Wl,--wrap=memcpy -pthread)
target_link_libraries(lines PRIVATE counted_core)
if(TARGET kernels_avx2)
  target_link_libraries(lines PRIVATE kernels_avx2 kernels_avx512)
endif()
