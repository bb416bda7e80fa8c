# liblodflow.so and liblodflow_cuda.so. Compiling the first is most of a user's first wait, so its
# sources are in three groups, each built in the cheapest way that keeps runs fast.

foreach(name program onnx)
  set(schema ${PROJECT_BINARY_DIR}/generated/proto/${name}.pb)
  add_custom_command(
    OUTPUT ${schema}.cc ${schema}.h
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out=${PROJECT_BINARY_DIR}/generated
            ${PROJECT_SOURCE_DIR}/proto/${name}.proto
    DEPENDS proto/${name}.proto)
  list(APPEND schema_headers ${schema}.h)
  list(APPEND schema_sources ${schema}.cc)
endforeach()
add_custom_target(lodflow_schema DEPENDS ${schema_headers})

# Moves the files that match `pattern` from the list `sources` to the list `group`.
macro(lodflow_take_sources group pattern)
  set(${group} ${sources})
  list(FILTER ${group} INCLUDE REGEX "${pattern}")
  list(FILTER sources EXCLUDE REGEX "${pattern}")
endmacro()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     platform/*.cc platform/*.cu framework/*.cc operators/*.cc operators/*.cu compiler/*.cc onnx/*.cc
     api/*.cc)
# What lies in a folder named cuda, mpi or nccl goes into the library of that name.
lodflow_take_sources(cuda_sources "/cuda/")
list(FILTER sources EXCLUDE REGEX "/(mpi|nccl)/")
list(REMOVE_ITEM sources api/c/loader.cc)
lodflow_take_sources(kernel_sources "[.]cu$")
lodflow_take_sources(operator_sources "^operators/")
lodflow_take_sources(runtime_sources "^(platform/|framework/(runtime/|io/json_|[^/]*$)|api/(function|specialized|distributed|streams|c/))")
set(compiler_sources ${sources})

# What a warm run executes, apart from the operators.
add_library(lodflow_runtime OBJECT ${runtime_sources})
target_precompile_headers(lodflow_runtime PRIVATE ${standard_headers})

add_library(lodflow_operators OBJECT ${operator_sources})
lodflow_add_cpu_kernels(lodflow_operators ${kernel_sources})
target_precompile_headers(lodflow_operators PRIVATE
                          ${standard_headers} <framework/registry.h> <platform/for_each.h>)

# What runs once for a file or a plan.
add_library(lodflow_compiler OBJECT ${schema_sources} ${compiler_sources})
add_dependencies(lodflow_compiler lodflow_schema)
target_compile_options(lodflow_compiler PRIVATE $<$<CONFIG:Release>:-O1>)
lodflow_compile_by_folder(lodflow_compiler ${compiler_sources})

add_library(lodflow SHARED)
set_target_properties(lodflow PROPERTIES BUILD_RPATH $ORIGIN)
target_compile_features(lodflow PUBLIC cxx_std_20)
target_include_directories(lodflow PUBLIC ${PROJECT_SOURCE_DIR})
set(dependencies fmt::fmt protobuf::libprotobuf Threads::Threads PkgConfig::glog PkgConfig::hwy
                 PkgConfig::RapidJSON ${CMAKE_DL_LIBS})
target_link_libraries(lodflow PRIVATE ${dependencies})
# The linker keeps the first copy of an inline function, so the fully optimized groups come first.
foreach(group lodflow_runtime lodflow_operators lodflow_compiler)
  set_target_properties(${group} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(${group} PRIVATE LODFLOW_BUILT_IN)
  target_include_directories(${group} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(${group} SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)
  target_link_libraries(${group} PRIVATE ${dependencies})
  target_sources(lodflow PRIVATE $<TARGET_OBJECTS:${group}>)
endforeach()
add_dependencies(lodflow_runtime lodflow_schema)

# The C interface. Its own version changes only if its binary interface does.
add_library(lodflow_c SHARED api/c/loader.cc)
add_library(lodflow::c ALIAS lodflow_c)
add_dependencies(lodflow_c lodflow)
set_target_properties(lodflow_c PROPERTIES SOVERSION 1)
target_compile_definitions(lodflow_c PRIVATE LODFLOW_VERSION="${PROJECT_VERSION}")
target_include_directories(lodflow_c PRIVATE ${PROJECT_SOURCE_DIR} INTERFACE ${PROJECT_SOURCE_DIR}/api/c)
target_link_libraries(lodflow_c PRIVATE ${CMAKE_DL_LIBS})
target_link_options(lodflow_c PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/api/c/lodflow.map)

set(cuda_major 0)
if(CMAKE_CUDA_COMPILER)
  find_package(CUDAToolkit 12.8 REQUIRED)
  set(cuda_major ${CUDAToolkit_VERSION_MAJOR})
  include(cmake/nvrtc.cmake)
  # Hopper's own instructions need a target of their own, whatever the other architectures are.
  set(sources ${cuda_sources})
  lodflow_take_sources(hopper_sources "[.]sm90a[.]cu$")
  add_library(lodflow_hopper OBJECT ${hopper_sources})
  set_target_properties(lodflow_hopper PROPERTIES
                        CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 POSITION_INDEPENDENT_CODE ON)
  target_compile_options(lodflow_hopper PRIVATE
                         -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr)
  target_include_directories(lodflow_hopper PRIVATE ${PROJECT_SOURCE_DIR})
  add_library(lodflow_cuda MODULE ${sources} $<TARGET_OBJECTS:lodflow_hopper>)
  lodflow_add_cuda_kernels(lodflow_cuda BY_FOLDER ${kernel_sources})
  target_compile_definitions(lodflow_cuda PRIVATE LODFLOW_BUILT_IN)
  target_link_libraries(lodflow_cuda PRIVATE lodflow lodflow_nvrtc CUDA::cudart_static CUDA::cublas
                                             CUDA::cublasLt)
endif()
set_source_files_properties(platform/support/nvidia_libraries.cc PROPERTIES
                            COMPILE_DEFINITIONS LODFLOW_CUDA_MAJOR=${cuda_major})
