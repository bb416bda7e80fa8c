# An operator's .cu file is compiled twice: as C++ for the CPU, and by nvcc for the GPU.

# CMake before 3.25.2 does not know this flag of nvcc's.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

function(lodflow_add_cpu_kernels target)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_sources(${target} PRIVATE ${ARGN})
endfunction()

# CMake gives a file one language, so nvcc gets a small file that includes it. With BY_FOLDER, that
# includes all sources of one folder (a unity build), so their local names must differ. Most of
# nvcc's time for a short file goes into the headers, which it parses for the host and again for
# each architecture, and cannot precompile.
function(lodflow_add_cuda_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 arg BY_FOLDER "" "")
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${target}_kernels)
  set(units "")
  foreach(source IN LISTS arg_UNPARSED_ARGUMENTS)
    cmake_path(ABSOLUTE_PATH source)
    set(unit ${source})
    if(arg_BY_FOLDER)
      cmake_path(GET source PARENT_PATH unit)
    endif()
    cmake_path(GET unit STEM LAST_ONLY unit)
    file(RELATIVE_PATH relative ${folder} ${source})
    string(APPEND includes_of_${unit} "#include \"${relative}\"\n")
    list(APPEND units ${unit})
  endforeach()
  list(REMOVE_DUPLICATES units)
  foreach(unit IN LISTS units)
    file(CONFIGURE OUTPUT ${folder}/${unit}.cu CONTENT "${includes_of_${unit}}")
    target_sources(${target} PRIVATE ${folder}/${unit}.cu)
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
