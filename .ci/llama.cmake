# llama-cpp-python never loads llama.cpp's `common` library, which takes most of the time to compile.
set(LLAMA_BUILD_COMMON OFF)
# The arithmetic is all in ggml, so the `llama` library needs no optimizing, which is most of the rest.
cmake_language(DEFER CALL target_compile_options llama PRIVATE -O0)
cmake_language(DEFER CALL target_precompile_headers llama PRIVATE
  <algorithm> <functional> <map> <memory> <regex> <set> <sstream> <string> <unordered_map> <vector>)
