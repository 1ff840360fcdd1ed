cmake_minimum_required(VERSION 3.18)
project(commbackend LANGUAGES NONE)

# Copied even by an editable install. torch fails to import wherever the entry point is visible and
# its module is not, as in an environment that borrows this one's site-packages.
install(DIRECTORY commbackend/_hook DESTINATION commbackend PATTERN __pycache__ EXCLUDE)

# Elsewhere the package installs without the extension, and `shm` reports itself unavailable.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  enable_language(CXX)
  add_subdirectory(backends/commbackend_shm/csrc)

  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS backends/commbackend_shm/csrc/python/*.cpp)
  nanobind_add_module(_core NOMINSIZE NB_DOMAIN commbackend ${binding_sources})
  set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(_core PRIVATE core)
  add_subdirectory(backends/commbackend_shm/csrc/ucx)
  if(TARGET core_ucx)
    add_subdirectory(backends/commbackend_shm/csrc/hybrid)
    target_link_libraries(_core PRIVATE core_hybrid)
  endif()
  install(TARGETS _core LIBRARY DESTINATION commbackend_shm)
endif()
