# The CUDA sources as plain C++, with this folder's headers in the place of CUDA's. It is never installed.
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
add_backend(emulated ${sources} device.cpp product.cpp)
# The product stands for hardware, and under the sanitizers it would take most of the time.
set_source_files_properties(product.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")
target_compile_definitions(_emulated PRIVATE PYIG_CUDA)
target_include_directories(_emulated BEFORE PRIVATE .)
# Shared memory is one untyped array, and shadow stacks would refuse the fibres' jumps.
target_compile_options(_emulated PRIVATE -O2 -fno-strict-aliasing -fcf-protection=none -fvisibility=hidden)
