pkg_check_modules(zip REQUIRED IMPORTED_TARGET libzip)

add_library(lodflow_command_line STATIC common/command_line.cc)
target_link_libraries(lodflow_command_line PUBLIC lodflow gflags PRIVATE PkgConfig::glog)

foreach(tool run_program inspect_program)
  file(GLOB tool_sources CONFIGURE_DEPENDS ${tool}/*.cc)
  lodflow_add_program(${tool} ${tool_sources})
  target_link_libraries(${tool} PRIVATE lodflow_command_line)
endforeach()
target_link_libraries(run_program PRIVATE PkgConfig::zip)
