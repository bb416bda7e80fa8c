pkg_check_modules(zip REQUIRED IMPORTED_TARGET libzip)

add_library(lodflow_command_line STATIC command_line.cc)
target_link_libraries(lodflow_command_line PUBLIC lodflow gflags PRIVATE PkgConfig::glog)

lodflow_add_program(run_program run_program.cc feed_reader.cc npy.cc npz.cc profile.cc progress.cc
                    result_writer.cc)
lodflow_add_program(inspect_program inspect_program.cc explanation.cc graph.cc listing.cc
                    operator_list.cc)
target_link_libraries(run_program PRIVATE lodflow_command_line PkgConfig::zip)
target_link_libraries(inspect_program PRIVATE lodflow_command_line)
