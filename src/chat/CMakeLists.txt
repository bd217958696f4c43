# llama.cpp's chat formats behind a C interface, as a library that is loaded only when needed.

find_library(archive llama-chat PATHS "${llama_prefix}/lib" NO_DEFAULT_PATH NO_CACHE)
if(NOT archive)
  message(STATUS "${llama_prefix} lacks llama.cpp's chat parser, so native tool formats are left out")
  return()
endif()

add_library(llamaaddon-chat MODULE describe.cpp parse.cpp render.cpp storage.cpp support.cpp)
target_include_directories(llamaaddon-chat SYSTEM PRIVATE "${llama_prefix}/include/llama-chat")
target_compile_definitions(llamaaddon-chat PRIVATE ggml_abort=llamaaddon_chat_abort)  # as in the archive
# llama is linked for code that needs a model, which is never reached.
target_link_libraries(llamaaddon-chat PRIVATE "${archive}" llama)
set_target_properties(llamaaddon-chat PROPERTIES PREFIX "" UNITY_BUILD ON)
if(NOT MSVC)
  target_compile_options(llamaaddon-chat PRIVATE -O1 -Wall -Wextra -ffunction-sections)
endif()
if(APPLE)
  set_target_properties(llamaaddon-chat PROPERTIES INSTALL_RPATH "@loader_path")
  target_link_options(llamaaddon-chat PRIVATE LINKER:-dead_strip "LINKER:-exported_symbol,_llamaaddon_format_*")
elseif(UNIX)
  set_target_properties(llamaaddon-chat PROPERTIES INSTALL_RPATH "$ORIGIN")
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: llamaaddon_format_*; local: *; };\n")
  target_link_options(llamaaddon-chat PRIVATE LINKER:--gc-sections,--disable-new-dtags
    "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map")
endif()

install(TARGETS llamaaddon-chat LIBRARY DESTINATION llamaaddon/lib)
install(FILES "${llama_prefix}/share/licenses/llama-chat/LICENSE-jsonhpp" DESTINATION llamaaddon/lib)
