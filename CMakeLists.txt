cmake_minimum_required(VERSION 3.26)
project(pyig LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# A back end is one extension module: the shared bindings, and its own definitions of csrc/common/ops.h.
# Separate modules keep the linker from handing one instruction set's templates to another.
function(add_backend name)
  pybind11_add_module(_${name} NO_EXTRAS ${PROJECT_SOURCE_DIR}/csrc/bindings/module.cpp ${ARGN})
  target_include_directories(_${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  target_compile_definitions(_${name} PRIVATE PYIG_MODULE=_${name})
  target_compile_options(_${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
endfunction()

add_subdirectory(csrc/cpu)
add_subdirectory(csrc/cuda)
