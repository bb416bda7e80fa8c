# Hosts of liblodflow_c.so, which do not link to the engine.

add_executable(c_real_time real_time.cc)
target_link_libraries(c_real_time PRIVATE lodflow::c Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(c_real_time PROPERTIES ENABLE_EXPORTS ON)
add_test(NAME c_real_time COMMAND c_real_time WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

add_test(NAME c_other_protobuf
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/other-protobuf ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
