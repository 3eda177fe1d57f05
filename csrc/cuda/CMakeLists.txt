# The environment variable PYIG_CUDA is `off`, or the architectures to build (such as `90` or `80,90`).
# Without it, every generation that nvcc supports is built, if there is an nvcc.
set(sources chunks compact cooccurrence dense device forward_backward gather gradient maximize pieces score
    stats steps tables viterbi)
list(TRANSFORM sources REPLACE ".+" "${CMAKE_CURRENT_SOURCE_DIR}/\\0.cu")

option(PYIG_EMULATED "Also build the CUDA sources for the CPU, for tests" OFF)
if(PYIG_EMULATED)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/cuda/emulation emulation)
endif()

string(TOLOWER "$ENV{PYIG_CUDA}" wanted)
if(wanted STREQUAL "off")
  return()
elseif(NOT wanted MATCHES "^([0-9][0-9]+([,; ][0-9][0-9]+)*)?$")
  message(FATAL_ERROR "PYIG_CUDA must be off, or architectures such as 90 or 80,90, not '$ENV{PYIG_CUDA}'.")
endif()

if(DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER $ENV{CUDACXX})
endif()
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE version)
endif()
if(NOT version MATCHES "release (1[2-9]|[2-9][0-9])\\.")
  if(wanted)
    message(FATAL_ERROR "PYIG_CUDA is set, but there is no nvcc 12 or newer. Put one on PATH, or set CUDA_HOME.")
  endif()
  message(STATUS "pyig: no nvcc 12 or newer was found, so there will be no CUDA kernels")
  return()
endif()

if(wanted)
  string(REGEX MATCHALL "[0-9]+" architectures "${wanted}")
else()
  # Machine code for X.0 also runs on X.1 and later, so Turing and the first of each generation cover them all.
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE supported)
  string(REGEX MATCHALL "[0-9]+" architectures "${supported}")
  list(FILTER architectures INCLUDE REGEX "^(75|80|90|[0-9][0-9]0)$")
  list(REMOVE_DUPLICATES architectures)
endif()
# The newest also gets PTX, which the driver compiles for later devices.
list(SORT architectures COMPARE NATURAL)
list(GET architectures -1 newest)
list(TRANSFORM architectures REPLACE "^90$" 90a)  # with Hopper's own instructions
list(TRANSFORM architectures APPEND -real)
set(CMAKE_CUDA_ARCHITECTURES ${architectures} ${newest}-virtual)
message(STATUS "pyig: CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}. Set PYIG_CUDA=off to build without them.")

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
add_backend(cuda ${sources})
target_compile_definitions(_cuda PRIVATE PYIG_CUDA)
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0;--expt-relaxed-constexpr;-Xcompiler=-Wall,-Wextra>")
install(TARGETS _cuda LIBRARY DESTINATION pyig/ops)
