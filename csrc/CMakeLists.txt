cmake_minimum_required(VERSION 3.18)

file(STRINGS hdcc.h version REGEX "^#define HDCC_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(hdcc VERSION ${version} LANGUAGES C)

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2 -DNDEBUG") # the kernels are unrolled by hand: -O3 only adds size
if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)
  set(CMAKE_INSTALL_BINDIR lib)
endif()
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
if(NOT WIN32)
  find_package(Threads REQUIRED)
  set(threads Threads::Threads)
endif()
# Only on a CPU that platform/float_environment.h does not know is anything taken from libm.
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64|i.86|aarch64|arm64|ARM64|wasm32)$")
  set(libm m)
endif()

file(GLOB sources CONFIGURE_DEPENDS kernel_*.c engine/*.c isa/*.c load/*.c ops/*.c platform/*.c)
add_library(hdcc_objects OBJECT ${sources})
set_target_properties(hdcc_objects PROPERTIES C_STANDARD 11 POSITION_INDEPENDENT_CODE ON)

function(add_hdcc_library target kind exported)
  add_library(${target} ${kind} $<TARGET_OBJECTS:hdcc_objects>)
  add_library(hdcc::${exported} ALIAS ${target})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME hdcc EXPORT_NAME ${exported})
  target_link_libraries(${target} PRIVATE ${threads} ${libm})
  target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>)
  install(TARGETS ${target} EXPORT hdcc INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endfunction()

configure_file(hdcc.h include/hdcc.h COPYONLY) # so that add_subdirectory shows no private header
add_hdcc_library(hdcc SHARED hdcc)
add_hdcc_library(hdcc_static STATIC static)
if(WIN32)
  set_target_properties(hdcc PROPERTIES PREFIX lib WINDOWS_EXPORT_ALL_SYMBOLS ON)
  set_target_properties(hdcc_static PROPERTIES OUTPUT_NAME hdcc_static)
endif()
if(NOT SKBUILD) # a wheel cannot hold the links to a versioned name
  set_target_properties(hdcc PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()
install(FILES hdcc.h TYPE INCLUDE)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/hdcc)
write_basic_package_version_file(hdcc-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT hdcc NAMESPACE hdcc:: FILE hdcc-targets.cmake DESTINATION ${package})
install(FILES hdcc-config.cmake ${PROJECT_BINARY_DIR}/hdcc-config-version.cmake
        DESTINATION ${package})

list(TRANSFORM libm PREPEND " -l" OUTPUT_VARIABLE libm_flag)
file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(hdcc.pc.in hdcc.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/hdcc.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(SKBUILD) # the wheel also has the cffi module, and the sources for `hdcc export`
  find_package(Python REQUIRED COMPONENTS Interpreter)
  add_custom_command(
    OUTPUT binding.py
    COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/write_binding.py ${PROJECT_SOURCE_DIR}/hdcc.h binding.py
    DEPENDS hdcc.h write_binding.py
    VERBATIM)
  add_custom_target(binding ALL DEPENDS binding.py)
  install(FILES ${PROJECT_BINARY_DIR}/binding.py DESTINATION .)
  install(DIRECTORY ./ DESTINATION src FILES_MATCHING PATTERN *.c PATTERN *.h)
endif()
