# The `kernels` library. It is built with the extension, so editing a kernel does not rebuild llama.cpp.

include(CheckCXXCompilerFlag)

add_library(kernels STATIC choice.cpp)
target_include_directories(kernels INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}/..")
target_link_libraries(kernels PRIVATE llama)

set(private_headers "${LLAMA_INCLUDE_DIR}/ggml-private")
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" OR CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  set(absent "they are written for x86-64 only")
elseif(WIN32 OR APPLE)
  set(absent "they are not built on Windows or macOS")
elseif(NOT EXISTS "${private_headers}/ggml-backend-impl.h")
  set(absent "this build uses your own llama.cpp, which does not install the private headers that they need")
endif()
if(absent)
  message(STATUS "Building without llamaaddon's CPU kernels: ${absent}")
  target_compile_definitions(kernels PRIVATE "KERNELS_ABSENT=\"${absent}\"")
  return()
endif()

target_sources(kernels PRIVATE attention.cpp graph.cpp hooks.cpp plan.cpp products.cpp recurrent.cpp rows.cpp small.cpp
  stages.cpp team.cpp weights.cpp)
target_include_directories(kernels SYSTEM PRIVATE "${private_headers}")
target_compile_options(kernels PRIVATE -Wall -Wextra)

function(llamaaddon_add_instruction_set name)
  check_cxx_compiler_flag("${ARGV1}" builds_${name})
  if(NOT builds_${name})
    return()
  endif()
  add_library(kernels_${name} OBJECT simd/instruction_set.cpp)
  target_compile_definitions(kernels_${name} PRIVATE KERNELS_${name})
  # A compiler that fused multiplications and additions at will would round a token differently in each loop.
  target_compile_options(kernels_${name} PRIVATE ${ARGN} -mavx2 -mfma -mf16c -mprfchw -ffp-contract=off -fno-math-errno
    -fno-strict-aliasing -Wall -Wextra -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  # Linked directly: a weak reference would not pull it out of an archive.
  target_sources(kernels INTERFACE $<TARGET_OBJECTS:kernels_${name}>)
  add_dependencies(kernels kernels_${name})
endfunction()

llamaaddon_add_instruction_set(AVX2 -mavx2)
llamaaddon_add_instruction_set(AVX_VNNI -mavxvnni)
llamaaddon_add_instruction_set(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
llamaaddon_add_instruction_set(AVX512_VNNI -mavx512vnni -mavx512f -mavx512bw -mavx512dq -mavx512vl)
