# The GPUs to compile for, unless CMAKE_CUDA_ARCHITECTURES or CUDAARCHS says.
#
# A driver that is older than the toolkit takes machine code, but cannot compile PTX. And a GPU gets
# only the kernels of the architecture that its code was compiled for: one launch for a recurrent
# layer needs 80, and clusters need 90.

function(lodflow_default_architectures result)
  if(DEFINED ENV{CUDAARCHS})
    set(${result} "$ENV{CUDAARCHS}" PARENT_SCOPE)
    return()
  endif()
  if(SKBUILD)
    set(${result} 75 80 90-real 100-real 120 PARENT_SCOPE)
    return()
  endif()

  # A checkout builds for the GPUs of its own machine, if it has any that nvcc knows.
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  string(REPLACE "." "" capabilities "${capabilities}")
  string(REPLACE "\n" ";" capabilities "${capabilities}")
  list(FILTER capabilities INCLUDE REGEX "^[0-9]+$")
  list(REMOVE_DUPLICATES capabilities)
  set(own "")
  foreach(capability IN LISTS capabilities)
    if(known MATCHES "sm_${capability}\n")
      list(APPEND own ${capability}-real)
    endif()
  endforeach()
  if(own)
    set(${result} ${own} 80-virtual PARENT_SCOPE)
  else()
    set(${result} 75-virtual 80 90-real PARENT_SCOPE)
  endif()
endfunction()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  lodflow_default_architectures(architectures)
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "GPUs to compile for")
endif()
