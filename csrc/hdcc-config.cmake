# Gives hdcc::hdcc, the shared library, and hdcc::static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/hdcc-targets.cmake)
