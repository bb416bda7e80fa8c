# The libFuzzer targets. They need the instrumented library of the preset `sanitize`.

set(own target.cc trial.cc samples.cc runs.cc feed_edits.cc operator_edits.cc program_edits.cc
        programs.cc tensors.cc feeds.cc onnx.cc)
if(NOT CMAKE_CXX_FLAGS_RELEASE MATCHES "sanitize-coverage")
  # This is for clang-tidy.
  add_library(fuzz_sources OBJECT EXCLUDE_FROM_ALL ${own})
  target_link_libraries(fuzz_sources PRIVATE lodflow protobuf::libprotobuf)
  target_include_directories(fuzz_sources SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)
  return()
endif()

file(GLOB cases CONFIGURE_DEPENDS ../cases/*.cc)
set(support script.cc tensors.cc gradients.cc loop_writer.cc random_loop.cc recurrent_reference.cc)
list(TRANSFORM support PREPEND ../support/)
# Only the product's code is to guide the fuzzer, or to cost it time.
set(bare -fno-sanitize=all -fno-sanitize-coverage=inline-8bit-counters,pc-table)
set_source_files_properties(${own} PROPERTIES COMPILE_OPTIONS "${bare}")
set_source_files_properties(${cases} ${support} PROPERTIES COMPILE_OPTIONS "${bare};-O0")

add_library(fuzz_common OBJECT EXCLUDE_FROM_ALL target.cc trial.cc samples.cc ${cases} ${support})
lodflow_add_cpu_kernels(fuzz_common ../support/probe_operators.cu)
target_link_libraries(fuzz_common PUBLIC lodflow)

function(lodflow_add_fuzzer name)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${name}.cc ${ARGN})
  target_link_libraries(fuzz_${name} PRIVATE fuzz_common)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endfunction()

set(inspect ${PROJECT_SOURCE_DIR}/tools/inspect_program)
set(run ${PROJECT_SOURCE_DIR}/tools/run_program)
lodflow_add_fuzzer(runs feed_edits.cc operator_edits.cc program_edits.cc)
lodflow_add_fuzzer(programs ${inspect}/explanation.cc ${inspect}/graph.cc ${inspect}/listing.cc)
target_link_libraries(fuzz_programs PRIVATE protobuf::libprotobuf)
target_include_directories(fuzz_programs SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)
lodflow_add_fuzzer(onnx)
target_link_libraries(fuzz_onnx PRIVATE protobuf::libprotobuf)
target_include_directories(fuzz_onnx SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)
lodflow_add_fuzzer(tensors)
lodflow_add_fuzzer(feeds ${run}/feed_reader.cc ${run}/npy.cc ${run}/npz.cc)
pkg_check_modules(zip REQUIRED IMPORTED_TARGET libzip)
target_link_libraries(fuzz_feeds PRIVATE PkgConfig::zip)
