# Shortens the build of llama.cpp's server. libllama and ggml, which do all the arithmetic, keep
# their Release flags. Of the rest, only the files that a token passes through are optimized.
function(shorten_server_build)
  foreach(target llama-common mtmd server-context llama-server-impl)
    target_compile_options(${target} PRIVATE -O0)
    target_precompile_headers(${target} PRIVATE
      <algorithm> <chrono> <filesystem> <fstream> <functional> <map> <memory> <mutex> <random>
      <regex> <set> <sstream> <thread> <unordered_map> <unordered_set> <vector>)
  endforeach()
  target_compile_options(cpp-httplib PRIVATE -O1)
  set(token_path common/common common/json common/sampling)
  foreach(part common context http queue slot-sched stream task)
    list(APPEND token_path tools/server/server-${part})
  endforeach()
  foreach(file ${token_path})
    set_source_files_properties(${CMAKE_SOURCE_DIR}/${file}.cpp
      TARGET_DIRECTORY llama-common server-context
      PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
  endforeach()
endfunction()

cmake_language(DEFER CALL shorten_server_build)
