find_package(Threads REQUIRED)

function(add_cpu_backend name)
  add_backend(${name} mixture.cpp stats.cpp screen.cpp sparse.cpp gradient.cpp columns.cpp forward_backward.cpp
              viterbi.cpp maximize.cpp rows.cpp cooccurrence.cpp seeds.cpp prior.cpp join.cpp)
  # Neither math flag changes a result. Without them, loops with sqrt or a select do not vectorise.
  target_compile_options(_${name} PRIVATE -fno-math-errno -fno-trapping-math -ffp-contract=fast -fopenmp-simd ${ARGN})
  target_link_libraries(_${name} PRIVATE Threads::Threads)
  # GCC's OpenMP runtime is the one that torch loads on Linux, so the kernels run on torch's own threads.
  # Any other runtime would be a second one in the process.
  if(LINUX_GCC)
    target_compile_options(_${name} PRIVATE -fopenmp)
    target_link_options(_${name} PRIVATE -fopenmp)
  endif()
  install(TARGETS _${name} LIBRARY DESTINATION pyig/ops)
endfunction()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set(LINUX_GCC ON)
endif()

add_cpu_backend(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_backend(avx2 -mavx2 -mfma -mbmi)
  add_cpu_backend(avx512 -mfma -mbmi -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()
