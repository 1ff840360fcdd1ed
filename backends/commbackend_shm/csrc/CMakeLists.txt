# The core, without Python or torch. A folder includes only from those listed before it:
# base, kernels, sync, p2p, collectives, python.
find_package(Threads REQUIRED)

file(GLOB shm_sources CONFIGURE_DEPENDS base/*.cpp sync/*.cpp p2p/*.cpp collectives/*.cpp)
add_library(shm_core STATIC ${shm_sources} kernels/simd.cpp)
# Most of a file's time goes on the standard headers, and a small call gains from the inlining.
set_target_properties(shm_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set(shm_targets shm_core)

# kernels.cpp is compiled once per instruction set, and simd.cpp picks one at run time.
macro(add_kernels level)
  add_library(shm_kernels_${level} OBJECT kernels/kernels.cpp)
  target_compile_definitions(shm_kernels_${level} PRIVATE SHM_KERNELS=${level}_kernels)
  target_compile_options(shm_kernels_${level} PRIVATE -ffp-contract=off ${ARGN})
  target_sources(shm_core PRIVATE $<TARGET_OBJECTS:shm_kernels_${level}>)
  list(APPEND shm_targets shm_kernels_${level})
endmacro()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # A core that predates PREFETCHW takes it for a no-op.
  add_kernels(baseline -mprfchw)
  add_kernels(avx2 -mprfchw -mavx2 -mf16c)
  add_kernels(avx512 -mprfchw -mavx512f -mavx512bw -mavx512dq -mavx512vl)
else()
  add_kernels(baseline)
endif()

foreach(target IN LISTS shm_targets)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_options(${target} PRIVATE -Wall -Wextra)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
endforeach()
target_link_libraries(shm_core PUBLIC Threads::Threads)
