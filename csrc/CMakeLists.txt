cmake_minimum_required(VERSION 3.18)
project(hdcc VERSION 0.1.0 LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2 -DNDEBUG")
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(hdcc SHARED ${sources})
set_target_properties(hdcc PROPERTIES C_STANDARD 11)
target_link_libraries(hdcc PRIVATE Threads::Threads)
install(TARGETS hdcc LIBRARY DESTINATION lib)
install(FILES hdcc.h DESTINATION include)

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  add_custom_command(
    OUTPUT binding.py
    COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/write_binding.py ${PROJECT_SOURCE_DIR}/hdcc.h binding.py
    DEPENDS hdcc.h write_binding.py)
  add_custom_target(binding ALL DEPENDS binding.py)
  install(FILES ${PROJECT_BINARY_DIR}/binding.py DESTINATION .)
endif()
