# lodflow_nvrtc compiles generated source. It needs no GPU, so the tests link it too.

# What generated source may include. The library carries their text.
set(embedded_headers platform/accumulator.h platform/activation.h platform/host_device.h
                     platform/codegen/cuda/runtime_math.h platform/cuda/mma_tile.h
                     platform/cuda/mma_16bit.h operators/fusion/cuda/map_kernel.h
                     operators/scan/scan_job.h operators/scan/cuda/scan_kernel.h)
foreach(name engine/cell gate gru_cell lstm_cell rnn_cells)
  list(APPEND embedded_headers operators/recurrent/${name}.h)
endforeach()
foreach(name launch access exchange grid_barrier cluster_kernel column_kernel grid_kernel step_kernel
             fast_gate mma_layout warp_matrix mma_kernel grid_tile_16bit)
  list(APPEND embedded_headers operators/recurrent/engine/cuda/${name}.h)
endforeach()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${embedded_headers})

set(header_names "")
set(header_texts "")
foreach(header IN LISTS embedded_headers)
  file(READ ${PROJECT_SOURCE_DIR}/${header} text)
  string(APPEND header_names "\"${header}\",\n")
  string(APPEND header_texts "R\"embedded(${text})embedded\",\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/embedded_headers.h @ONLY CONTENT [[
inline constexpr const char* kHeaderNames[] = {@header_names@};
inline constexpr const char* kHeaderTexts[] = {@header_texts@};
]])

set(nvrtc_source platform/codegen/cuda/compile_kernel.cc)
list(REMOVE_ITEM cuda_sources ${nvrtc_source})
add_library(lodflow_nvrtc STATIC ${nvrtc_source})
set_target_properties(lodflow_nvrtc PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(lodflow_nvrtc SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(lodflow_nvrtc PRIVATE lodflow CUDA::nvrtc)
