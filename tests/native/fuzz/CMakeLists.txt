add_library(fuzz_trials STATIC arguments.cpp operators.cpp trial.cpp)
target_include_directories(fuzz_trials PUBLIC .)
target_link_libraries(fuzz_trials PUBLIC warpgather_c)

if(WARPGATHER_FUZZ)
  # Only the library's coverage should guide it, and tracing the loops that fill tensors is slow.
  target_compile_options(fuzz_trials PRIVATE -fno-sanitize=fuzzer-no-link)
  add_executable(fuzzer fuzzer.cpp)
  target_link_libraries(fuzzer PRIVATE fuzz_trials warpgather)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
