cmake_minimum_required(VERSION 3.21...3.31)
project(llamaaddon LANGUAGES C CXX)

option(LLAMAADDON_SANITIZE "Build the extension with AddressSanitizer and UBSan" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
if(SKBUILD_SOABI)
  set(Python_SOABI "${SKBUILD_SOABI}")  # in a cross build, the interpreter's own is the wrong one
endif()
if(MSVC)
  # /EHsc assumes that a C function never throws, but a failed assertion leaves llama.cpp's as an exception.
  string(REPLACE /EHsc /EHs CMAKE_CXX_FLAGS "${CMAKE_CXX_FLAGS}")
  add_compile_options(/utf-8 /bigobj /permissive-)
endif()
include(vendor/llama.cpp/provide.cmake)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(LLAMAADDON_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=undefined -fno-omit-frame-pointer -g)
  add_compile_options(${sanitizers})
  add_link_options(${sanitizers})
endif()

add_subdirectory(src/chat)
add_subdirectory(src/kernels)

set(sources "${CMAKE_CURRENT_SOURCE_DIR}/src/addon")
file(GLOB_RECURSE cython_sources CONFIGURE_DEPENDS "${sources}/*.pyx" "${sources}/*.pxd")
file(GLOB_RECURSE cpp_sources CONFIGURE_DEPENDS "${sources}/*.cpp")
add_custom_command(
  OUTPUT _addon.cpp
  COMMAND Python::Interpreter -m cython --cplus --module-name llamaaddon._addon -I "${sources}/includes"
          "${sources}/addon.pyx" --output-file _addon.cpp
  DEPENDS ${cython_sources}
  VERBATIM)

python_add_library(_addon MODULE WITH_SOABI _addon.cpp ${cpp_sources})
target_include_directories(_addon PRIVATE "${sources}")
target_include_directories(_addon SYSTEM PRIVATE "${LLAMA_INCLUDE_DIR}/ggml-private")
target_link_libraries(_addon PRIVATE kernels llama ${CMAKE_DL_LIBS})
if(TARGET mtmd)
  target_link_libraries(_addon PRIVATE mtmd)
else()
  set_property(SOURCE "${sources}/images/projector.cpp" APPEND PROPERTY COMPILE_DEFINITIONS MTMD_ABSENT)
endif()

if(NOT MSVC)
  target_compile_options(_addon PRIVATE -Werror=deprecated-declarations)
  # The generated glue gains nothing from -O3 and compiles in half the time without it.
  set_source_files_properties(_addon.cpp PROPERTIES COMPILE_OPTIONS -O1)
  set_source_files_properties(${cpp_sources} PROPERTIES COMPILE_OPTIONS "-Wall;-Wextra;-fno-trapping-math")
endif()

if(APPLE)
  set_target_properties(_addon PROPERTIES INSTALL_RPATH "@loader_path/lib")
elseif(UNIX)
  set_target_properties(_addon PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  # RPATH, unlike RUNPATH, outranks LD_LIBRARY_PATH and also serves the libraries' own dependencies.
  target_link_options(_addon PRIVATE LINKER:--disable-new-dtags)
endif()

install(TARGETS _addon LIBRARY DESTINATION llamaaddon)
llamaaddon_bundle_llama(llamaaddon/lib)
