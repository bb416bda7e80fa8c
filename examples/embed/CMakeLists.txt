# A project of its own, which needs only an installed lodflow:
#
#   cmake -S examples/embed -B /tmp/embed -DCMAKE_PREFIX_PATH=PREFIX && cmake --build /tmp/embed
cmake_minimum_required(VERSION 3.22)
project(embed LANGUAGES CXX)

find_package(lodflow 0.1 REQUIRED)
add_executable(embed main.cc)
target_link_libraries(embed PRIVATE lodflow)
