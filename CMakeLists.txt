cmake_minimum_required(VERSION 3.22)
project(lodflow VERSION 0.1.0 LANGUAGES CXX)

option(LODFLOW_CUDA "Build the CUDA library if nvcc is found" ON)
option(LODFLOW_MPI "Build the MPI and NCCL libraries if those are found" ON)
option(LODFLOW_PYTHON "Build the Python package, as pip always does" OFF)
option(LODFLOW_WERROR "Treat warnings as errors" "$ENV{CI}")

include(cmake/toolchain.cmake)
include(cmake/operators.cmake)

find_package(fmt REQUIRED)
find_package(gflags REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(Protobuf REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(glog REQUIRED IMPORTED_TARGET libglog)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET libhwy)
pkg_check_modules(RapidJSON REQUIRED IMPORTED_TARGET RapidJSON)

set(schema ${PROJECT_BINARY_DIR}/generated/proto/program.pb)
add_custom_command(
  OUTPUT ${schema}.cc ${schema}.h
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out=${PROJECT_BINARY_DIR}/generated
          ${PROJECT_SOURCE_DIR}/proto/program.proto
  DEPENDS proto/program.proto)
add_custom_target(lodflow_schema DEPENDS ${schema}.h)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS
     platform/*.cc platform/*.cu framework/*.cc operators/*.cc compiler/*.cc api/*.cc)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS operators/*.cu)
# What lies in a folder named cuda, mpi or nccl goes into the library of that name.
set(cuda_sources ${sources})
list(FILTER cuda_sources INCLUDE REGEX "/cuda/[^/]*$")
list(FILTER sources EXCLUDE REGEX "/(cuda|mpi|nccl)/[^/]*$")

add_library(lodflow SHARED ${schema}.cc ${sources})
add_dependencies(lodflow lodflow_schema)
lodflow_add_cpu_kernels(lodflow ${kernel_sources})
set_target_properties(lodflow PROPERTIES BUILD_RPATH $ORIGIN)
target_compile_features(lodflow PUBLIC cxx_std_20)
target_include_directories(lodflow PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(lodflow SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(lodflow
  PRIVATE fmt::fmt protobuf::libprotobuf Threads::Threads PkgConfig::glog PkgConfig::hwy
          PkgConfig::RapidJSON ${CMAKE_DL_LIBS})

if(CMAKE_CUDA_COMPILER)
  find_package(CUDAToolkit 12.8 REQUIRED)
  include(cmake/nvrtc.cmake)
  add_library(lodflow_cuda MODULE ${cuda_sources})
  lodflow_add_cuda_kernels(lodflow_cuda ${kernel_sources})
  target_link_libraries(lodflow_cuda PRIVATE lodflow lodflow_nvrtc CUDA::cudart_static CUDA::cublas)
endif()

include(cmake/ranks.cmake)

# A program that loads the CUDA library when it is asked for a GPU, and MPI's for several ranks.
function(lodflow_add_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE lodflow)
  add_dependencies(${name} lodflow_ranks)
  if(TARGET lodflow_cuda)
    add_dependencies(${name} lodflow_cuda)
  endif()
endfunction()

add_subdirectory(tools)
include(cmake/install.cmake)
if(LODFLOW_PYTHON OR SKBUILD)
  add_subdirectory(python)
endif()
if(SKBUILD)
  return()
endif()
add_subdirectory(examples)
if(PROJECT_IS_TOP_LEVEL)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
