find_package(benchmark REQUIRED)
pkg_check_modules(openblas REQUIRED IMPORTED_TARGET openblas)

lodflow_add_program(bench_core executor.cc allocation.cc gemm.cc)
target_link_libraries(bench_core PRIVATE benchmark::benchmark_main PkgConfig::openblas)
