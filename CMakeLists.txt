cmake_minimum_required(VERSION 3.18)
project(overlap LANGUAGES CXX)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
pybind11_add_module(_C NO_EXTRAS ${sources})
target_compile_features(_C PRIVATE cxx_std_17)
target_compile_options(_C PRIVATE -Wall -Wextra)
target_include_directories(_C PRIVATE csrc)
target_link_libraries(_C PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _C DESTINATION overlap)
