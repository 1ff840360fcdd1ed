# The `hybrid` transport, which is composed of those in shm/ and ucx/. It needs the target `core_ucx`.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(core_hybrid STATIC ${sources})
set_target_properties(core_hybrid PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_options(core_hybrid PRIVATE -Wall -Wextra)
target_link_libraries(core_hybrid PUBLIC core_ucx)
