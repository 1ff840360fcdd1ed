# The `ucx` transport, and the private copy of UCX that it loads. Both come from PyPI's libucx-cu12,
# if `Python_EXECUTABLE` has it. Otherwise the target `core_ucx` does not exist.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.metadata as m
wheel = m.distribution('libucx-cu12')
licence = next(file for file in wheel.files if file.name == 'LICENSE')
tool = next(file for file in m.files('patchelf') if file.name == 'patchelf')
print(wheel.locate_file('libucx'), licence.locate(), tool.locate(), sep=';', end='')"
  OUTPUT_VARIABLE found ERROR_QUIET)
if(NOT found)
  message(WARNING "libucx-cu12 or patchelf is not installed, so this build has no backend `ucx`")
  return()
endif()
list(POP_FRONT found wheel licence patchelf)

set(bundle "${CMAKE_CURRENT_BINARY_DIR}/libucx")
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/bundle.py" "${wheel}/lib" "${bundle}"
    "${patchelf}" "${CMAKE_NM}" "${CMAKE_STRIP}"
  RESULT_VARIABLE failed)
if(failed)
  message(WARNING "UCX could not be renamed (that needs patchelf 0.19), so this build has no backend `ucx`")
  return()
endif()
configure_file("${licence}" "${bundle}/LICENSE" COPYONLY)
install(DIRECTORY "${bundle}" DESTINATION commbackend_shm)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(core_ucx STATIC ${sources})
set_target_properties(core_ucx PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_options(core_ucx PRIVATE -Wall -Wextra)
target_compile_definitions(core_ucx PUBLIC COMMBACKEND_HAS_UCX)
target_include_directories(core_ucx SYSTEM PUBLIC "${wheel}/include")
target_link_libraries(core_ucx PUBLIC core ${CMAKE_DL_LIBS})
