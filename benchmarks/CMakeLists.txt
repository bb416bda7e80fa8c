find_package(benchmark REQUIRED)
pkg_check_modules(openblas REQUIRED IMPORTED_TARGET openblas)

lodflow_add_program(bench_core executor.cc allocation.cc balance.cc gemm.cc passes.cc sparse.cc)
target_link_libraries(bench_core PRIVATE benchmark::benchmark_main PkgConfig::openblas)

# The lengths are compiled in, so that the program runs from anywhere.
foreach(corpus sentences reviews)
  file(STRINGS lengths-${corpus}.txt lines)
  string(REGEX REPLACE "[; ]+" "," ${corpus} "${lines}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS lengths-${corpus}.txt)
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/lengths.h CONTENT
     "inline constexpr int kSentences[] = {${sentences}};\ninline constexpr int kReviews[] = {${reviews}};\n")

lodflow_add_program(bench_workloads bench_workloads.cc cells.cc workloads.cc)
target_include_directories(bench_workloads SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(bench_workloads PRIVATE lodflow_command_line)
