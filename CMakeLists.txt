# Builds attnmask.backends.cuda._hopper. setup.py runs this; docs/cuda.md shows how to run it by hand.
cmake_minimum_required(VERSION 3.24)
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
project(attnmask LANGUAGES CXX CUDA)

option(ATTNMASK_STRICT "Fail on register spills and on serialised wgmma" OFF)
set(CUTLASS_INCLUDE_DIR "$ENV{CUTLASS_INCLUDE_DIR}" CACHE PATH "The folder that holds cute/ and cutlass/")
if(NOT EXISTS "${CUTLASS_INCLUDE_DIR}/cute/arch/mma_sm90.hpp")
  message(FATAL_ERROR "CUTLASS_INCLUDE_DIR must hold cute/arch/mma_sm90.hpp, but it is '${CUTLASS_INCLUDE_DIR}'")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# The kernels know nothing of Python, so only the binding is compiled again for another version of it.
add_library(kernels STATIC
  csrc/launch/backward_dkdv.cu
  csrc/launch/backward_dq.cu
  csrc/launch/forward.cu
  csrc/launch/small_kernels.cu)
target_include_directories(kernels PUBLIC csrc)
target_include_directories(kernels SYSTEM PRIVATE "${CUTLASS_INCLUDE_DIR}")
target_compile_definitions(kernels PRIVATE CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
target_compile_options(kernels PRIVATE --expt-relaxed-constexpr)
if(ATTNMASK_STRICT)
  set_target_properties(kernels PROPERTIES
    CUDA_COMPILER_LAUNCHER "${Python_EXECUTABLE};${CMAKE_CURRENT_SOURCE_DIR}/csrc/strict.py")
  target_compile_options(kernels PRIVATE -Xptxas=-v)
endif()

pybind11_add_module(_hopper NO_EXTRAS csrc/binding.cpp)
target_link_libraries(_hopper PRIVATE kernels)
# torch brings its own CUDA runtime; ours must not be confused with it.
target_link_options(_hopper PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _hopper DESTINATION .)
