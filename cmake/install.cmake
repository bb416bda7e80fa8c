# `cmake --install`: the libraries, the commands, the headers and the package's description.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/lodflow)
set(include_folder ${CMAKE_INSTALL_INCLUDEDIR}/lodflow)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(run_program inspect_program PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
set_target_properties(lodflow PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS lodflow lodflow_c run_program inspect_program)
if(TARGET lodflow_cuda)
  set_target_properties(lodflow_cuda PROPERTIES INSTALL_RPATH "$ORIGIN;${CUDAToolkit_LIBRARY_DIR}")
  install(TARGETS lodflow_cuda DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
foreach(library IN LISTS rank_libraries)
  install(TARGETS ${library} DESTINATION ${CMAKE_INSTALL_LIBDIR})
endforeach()
install(DIRECTORY api framework operators platform DESTINATION ${include_folder}
        FILES_MATCHING PATTERN *.h PATTERN c EXCLUDE PATTERN streams EXCLUDE)
install(FILES api/c/lodflow.h TYPE INCLUDE)

# Paths start from the description's own folder, so an installation can be moved.
cmake_path(ABSOLUTE_PATH package_folder BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE here)
file(RELATIVE_PATH to_lib ${here} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH to_include ${here} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set(package_cmake [[${CMAKE_CURRENT_LIST_DIR}]])
set(package_lib ${package_cmake}/${to_lib})
set(package_include ${package_cmake}/${to_include}/lodflow)
set(package_c_include ${package_cmake}/${to_include})
configure_file(cmake/lodflow-config.cmake.in installed/lodflow-config.cmake @ONLY)
write_basic_package_version_file(lodflow-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/installed/lodflow-config.cmake
              ${PROJECT_BINARY_DIR}/lodflow-config-version.cmake cmake/operators.cmake
        DESTINATION ${package_folder})

file(RELATIVE_PATH to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set(pc_lib [[${pcfiledir}/..]])
set(pc_include "\${pcfiledir}/${to_include}")
configure_file(cmake/lodflow.pc.in installed/lodflow.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/installed/lodflow.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# The build folder is a package too.
set(package_cmake ${PROJECT_SOURCE_DIR}/cmake)
set(package_lib ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
set(package_include ${PROJECT_SOURCE_DIR})
set(package_c_include ${PROJECT_SOURCE_DIR}/api/c)
configure_file(cmake/lodflow-config.cmake.in lodflow-config.cmake @ONLY)
set(pc_lib ${package_lib})
set(pc_include ${package_c_include})
configure_file(cmake/lodflow.pc.in lodflow.pc @ONLY)
