find_package(GTest REQUIRED CONFIG)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cc)
list(FILTER test_sources EXCLUDE REGEX "/tests/(fuzz|c)/[^/]*$")
set(LODFLOW_TEST_FILES . CACHE STRING "A pattern for the paths of the test sources to build")
list(FILTER test_sources INCLUDE REGEX "${LODFLOW_TEST_FILES}")
lodflow_add_program(lodflow_tests ${test_sources})
lodflow_add_cpu_kernels(lodflow_tests support/probe_operators.cu)
if(CMAKE_CUDA_COMPILER)
  lodflow_add_cuda_kernels(lodflow_tests support/probe_operators.cu)
  file(GLOB nvrtc_tests CONFIGURE_DEPENDS */*nvrtc_test.cc)
  set_source_files_properties(${nvrtc_tests} PROPERTIES COMPILE_DEFINITIONS LODFLOW_HAS_NVRTC)
  target_link_libraries(lodflow_tests PRIVATE lodflow_nvrtc)
endif()
# The time goes into compiling the tests, not into running them.
target_compile_options(lodflow_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
set_source_files_properties(support/recurrent_reference.cc support/relative_error.cc support/tensors.cc
                            PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
list(TRANSFORM standard_headers REPLACE "<(.*)>" "$<$<COMPILE_LANGUAGE:CXX>:<\\1$<ANGLE-R>>"
     OUTPUT_VARIABLE test_headers)
foreach(header filesystem gmock/gmock.h api/builder.h api/model.h)
  list(APPEND test_headers "$<$<COMPILE_LANGUAGE:CXX>:<${header}$<ANGLE-R>>")
endforeach()
target_precompile_headers(lodflow_tests PRIVATE ${test_headers})
target_link_libraries(lodflow_tests PRIVATE lodflow::c GTest::gmock_main PkgConfig::hwy PkgConfig::RapidJSON)
lodflow_add_plugin(namesake_plugin support/namesake_plugin.cu)
add_dependencies(lodflow_tests lodflow_backends namesake_plugin run_program inspect_program example_plugin)

# Ranks need idle cores.
set(rank_tests Distributed.*:Ranks.*)
add_test(NAME ranks COMMAND lodflow_tests --gtest_brief=1 --gtest_filter=${rank_tests}
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(ranks PROPERTIES RUN_SERIAL ON TIMEOUT 900)

# With more shards than cores, a slow one holds up little.
set(shards 8)
foreach(shard RANGE 1 ${shards})
  math(EXPR index "${shard} - 1")
  add_test(NAME shard_${shard} COMMAND lodflow_tests --gtest_brief=1 --gtest_filter=-${rank_tests}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(shard_${shard} PROPERTIES TIMEOUT 900
                       ENVIRONMENT "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index}")
endforeach()

add_subdirectory(fuzz)
# These replace malloc, or load the engine in a way that the sanitizers refuse.
if(NOT CMAKE_CXX_FLAGS_RELEASE MATCHES sanitize)
  add_subdirectory(c)
endif()
