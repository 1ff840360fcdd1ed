# The core, without Python or torch. A folder includes only from those listed before it:
# base, kernels, calls, a folder for each transport, python.
find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS base/*.cpp calls/*.cpp shm/*.cpp)
add_library(core STATIC ${core_sources} kernels/simd.cpp)
# Most of a file's time goes on the standard headers, and a small call gains from the inlining.
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set(core_targets core)

# kernels.cpp is compiled once per instruction set, and simd.cpp picks one at run time.
macro(add_kernels level)
  add_library(kernels_${level} OBJECT kernels/kernels.cpp)
  target_compile_definitions(kernels_${level} PRIVATE KERNELS_NAME=${level}_kernels)
  target_compile_options(kernels_${level} PRIVATE -ffp-contract=off ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${level}>)
  list(APPEND core_targets kernels_${level})
endmacro()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # A core that predates PREFETCHW takes it for a no-op.
  add_kernels(baseline -mprfchw)
  add_kernels(avx2 -mprfchw -mavx2 -mf16c)
  add_kernels(avx512 -mprfchw -mavx512f -mavx512bw -mavx512dq -mavx512vl)
else()
  add_kernels(baseline)
endif()

foreach(target IN LISTS core_targets)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_options(${target} PRIVATE -Wall -Wextra)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
endforeach()
target_link_libraries(core PUBLIC Threads::Threads)
