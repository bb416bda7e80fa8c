# An operator's .cu file is compiled twice: as C++ for the CPU, and by nvcc for the GPU.

# CMake before 3.25.2 does not know this flag of nvcc's.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

function(lodflow_add_cpu_kernels target)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_sources(${target} PRIVATE ${ARGN})
endfunction()

# CMake gives a file one language, so nvcc gets a one-line file that includes it.
function(lodflow_add_cuda_kernels target)
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source FILENAME name)
    set(folder ${CMAKE_CURRENT_BINARY_DIR}/${target}_kernels)
    file(RELATIVE_PATH relative ${folder} ${source})
    file(CONFIGURE OUTPUT ${folder}/${name} CONTENT "#include \"${relative}\"\n")
    target_sources(${target} PRIVATE ${folder}/${name})
  endforeach()
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda;--expt-relaxed-constexpr>")
endfunction()

# lodflow_add_plugin(<name> <file>...) builds lib<name>.so for `run_program --plugin`. It has the
# CUDA kernels too if the project has enabled CUDA, and still loads on a machine without a GPU.
function(lodflow_add_plugin name)
  add_library(${name} MODULE)
  target_link_libraries(${name} PRIVATE lodflow)
  lodflow_add_cpu_kernels(${name} ${ARGN})
  get_property(languages GLOBAL PROPERTY ENABLED_LANGUAGES)
  if(CUDA IN_LIST languages)
    lodflow_add_cuda_kernels(${name} ${ARGN})
  endif()
endfunction()
