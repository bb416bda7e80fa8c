# Compilers, flags and output folders.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/generated)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_CURRENT_LIST_DIR}/with-ccache ${PROJECT_SOURCE_DIR} ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

# Integer tensors wrap on overflow, as they do on the GPU. errno would keep sqrt from vectorising.
set(cxx_flags -Wall -Wextra -Wno-missing-field-initializers -fwrapv -fno-math-errno
              -fopenmp-simd -fno-semantic-interposition -fvisibility-inlines-hidden)
if(LODFLOW_WERROR)
  list(APPEND cxx_flags -Werror)
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
# The vectors of Arm's SVE have no size, so they cannot be members or elements of arrays. NEON serves.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_compile_definitions("HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
endif()
# Unlike a RUNPATH, a program's RPATH also serves the libraries that it loads later.
add_link_options(LINKER:--as-needed LINKER:--disable-new-dtags)

# Parsing these takes longer than compiling a typical file, so they are precompiled.
set(standard_headers <algorithm> <array> <atomic> <chrono> <cmath> <functional> <map> <memory> <mutex>
                     <numeric> <optional> <set> <span> <sstream> <string> <variant> <vector>)
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fpch-preprocess>
                    "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:SHELL:-Xclang -fno-pch-timestamp>")

# A unity build: the given files of each folder are compiled as one. So two files of a folder may
# not use one name for different local things.
function(lodflow_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()

if(LODFLOW_CUDA)
  find_program(CMAKE_CUDA_COMPILER nvcc)
endif()
if(LODFLOW_CUDA AND CMAKE_CUDA_COMPILER)
  include(${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake)
  enable_language(CUDA)
else()
  unset(CMAKE_CUDA_COMPILER CACHE)
  message(STATUS "Building without CUDA")
endif()
