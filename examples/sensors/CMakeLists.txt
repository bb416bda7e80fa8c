# A project of its own, in C, which needs only an installed lodflow:
#
#   cmake -S examples/sensors -B /tmp/sensors -DCMAKE_PREFIX_PATH=PREFIX && cmake --build /tmp/sensors
cmake_minimum_required(VERSION 3.22)
project(sensors LANGUAGES C)

find_package(lodflow 0.1 REQUIRED)
add_executable(sensors main.c)
target_link_libraries(sensors PRIVATE lodflow::c)
