# llama-cpp-python never loads llama.cpp's `common` library, which takes most of the time to compile.
set(LLAMA_BUILD_COMMON OFF)
