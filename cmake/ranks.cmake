# liblodflow_mpi.so and liblodflow_nccl.so, which only a distributed model loads.

add_custom_target(lodflow_ranks)
if(LODFLOW_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(NOT MPI_CXX_FOUND)
  message(STATUS "Building without MPI")
  return()
endif()

add_library(lodflow_mpi MODULE platform/distributed/mpi/mpi_collectives.cc)
target_link_libraries(lodflow_mpi PRIVATE lodflow MPI::MPI_CXX)
set(rank_libraries lodflow_mpi)

if(TARGET lodflow_cuda)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
endif()
if(TARGET lodflow_cuda AND NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  add_library(lodflow_nccl MODULE platform/distributed/nccl/nccl_collectives.cc)
  target_include_directories(lodflow_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(lodflow_nccl PRIVATE lodflow CUDA::cudart_static ${NCCL_LIBRARY})
  list(APPEND rank_libraries lodflow_nccl)
else()
  message(STATUS "Building without NCCL")
endif()

set_target_properties(${rank_libraries} PROPERTIES
                      INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
add_dependencies(lodflow_ranks ${rank_libraries})
