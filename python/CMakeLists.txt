# The package is laid out in build/python/lodflow.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind REQUIRED CONFIG)

set(package ${CMAKE_CURRENT_BINARY_DIR}/lodflow)
file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cc)
nanobind_add_module(lodflow_python STABLE_ABI NB_DOMAIN lodflow NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(lodflow_python PRIVATE lodflow)
set_source_files_properties(binding/module.cc PROPERTIES
                            COMPILE_DEFINITIONS
  "LODFLOW_VERSION=\"${PROJECT_VERSION}\";LODFLOW_CUDA_MAJOR=${cuda_major}")
set_target_properties(lodflow_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN/lib)

file(MAKE_DIRECTORY ${package}/encoders ${package}/torch/_tracing)
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/lodflow
     lodflow/*.py lodflow/encoders/*.py lodflow/torch/*.py lodflow/torch/_tracing/*.py lodflow/py.typed)
foreach(module IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/lodflow/${module} ${package}/${module} SYMBOLIC)
endforeach()

nanobind_add_stub(lodflow_core_stub MODULE _core OUTPUT ${package}/_core.pyi
                  PYTHON_PATH ${package} DEPENDS lodflow_python)
set(stub_writer ${CMAKE_CURRENT_SOURCE_DIR}/binding/write_ops_stub.py)
add_custom_command(
  OUTPUT ${package}/ops.pyi
  COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=${CMAKE_CURRENT_BINARY_DIR}:$ENV{PYTHONPATH}
          ${Python_EXECUTABLE} -B ${stub_writer} ${package}/ops.pyi
  DEPENDS lodflow lodflow_python ${stub_writer} lodflow/_operators.py)
add_custom_target(python_package ALL DEPENDS ${package}/ops.pyi lodflow_core_stub)
add_dependencies(python_package lodflow_backends)

# A wheel's package folder is the prefix of a whole installation, with bin/, include/ and lib/.
if(SKBUILD)
  install(TARGETS lodflow_python DESTINATION .)
  install(FILES ${package}/_core.pyi ${package}/ops.pyi DESTINATION .)
endif()
