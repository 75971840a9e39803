cmake_minimum_required(VERSION 3.18)
project(examples C CXX)
find_package(hdcc 0.2 REQUIRED)

add_executable(stream stream.c)
target_link_libraries(stream hdcc::static)

add_executable(generate generate.c)
target_link_libraries(generate hdcc::static)

add_executable(server server.cpp)
target_compile_features(server PRIVATE cxx_std_11)
target_link_libraries(server hdcc::hdcc)

add_executable(speculate speculate.c)
target_link_libraries(speculate hdcc::static)
