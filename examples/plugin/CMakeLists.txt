# A project of its own, which needs only a checkout in which `make` has run:
#
#   cmake -S examples/plugin -B /tmp/plugin -Dlodflow_DIR=$PWD/build && cmake --build /tmp/plugin
cmake_minimum_required(VERSION 3.22)
project(sequence_decay LANGUAGES CXX)

find_package(lodflow REQUIRED)
lodflow_add_plugin(sequence_decay sequence_decay.cu)
