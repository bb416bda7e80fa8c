# lodflow_nvrtc compiles generated source. It needs no GPU, so the tests link it too.

# What generated source may include. The library carries their text.
set(embedded_headers platform/accumulator.h platform/activation.h
                     platform/codegen/cuda/runtime_math.h platform/cuda/mma_tile.h
                     operators/fusion/cuda/map_kernel.h operators/recurrent/engine/cell.h)
foreach(name launch access exchange grid_barrier cluster_kernel column_kernel grid_kernel step_kernel
                     fast_gate)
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
