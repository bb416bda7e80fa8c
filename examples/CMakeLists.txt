# The plug-in is built as a user would build it: by a separate project, against this build folder.
include(ExternalProject)
ExternalProject_Add(example_plugin
  SOURCE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/plugin
  PREFIX plugin
  CMAKE_CACHE_ARGS
    -Dlodflow_DIR:PATH=${PROJECT_BINARY_DIR}
    -DCMAKE_CXX_COMPILER:FILEPATH=${CMAKE_CXX_COMPILER}
    -DCMAKE_CXX_FLAGS_RELEASE:STRING=${CMAKE_CXX_FLAGS_RELEASE}
    -DCMAKE_EXPORT_COMPILE_COMMANDS:BOOL=ON
    -DCMAKE_LIBRARY_OUTPUT_DIRECTORY:PATH=${CMAKE_LIBRARY_OUTPUT_DIRECTORY}
  BUILD_ALWAYS ON
  INSTALL_COMMAND ""
  DEPENDS lodflow)

# .ci/install builds this one as a user would. Here it meets the warnings and the linter.
lodflow_add_program(example_embed embed/main.cc)
