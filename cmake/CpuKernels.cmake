# Compiles kernel sources once per instruction set, each in its own namespace.
set(WARPGATHER_ISAS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND WARPGATHER_ISAS avx2 avx512)
  set(WARPGATHER_FLAGS_avx2 -mavx2 -mfma -mf16c)
  set(WARPGATHER_FLAGS_avx512 ${WARPGATHER_FLAGS_avx2}
      -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  target_compile_definitions(warpgather_options INTERFACE WARPGATHER_HAS_X86_KERNELS)
endif()

# UNFUSED sources hold coordinate arithmetic, which must round alike on every instruction set.
function(warpgather_add_cpu_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 sources "" "" "FUSED;UNFUSED")
  set_source_files_properties(${sources_FUSED} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
  set_source_files_properties(${sources_UNFUSED} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
  foreach(isa IN LISTS WARPGATHER_ISAS)
    set(objects ${target}_${isa})
    add_library(${objects} OBJECT ${sources_FUSED} ${sources_UNFUSED})
    target_link_libraries(${objects} PRIVATE warpgather_options)
    target_compile_definitions(${objects} PRIVATE WARPGATHER_ISA=${isa})
    # Loops that choose between floats vectorise only if comparisons are known not to trap.
    target_compile_options(${objects} PRIVATE ${WARPGATHER_FLAGS_${isa}} -fno-trapping-math)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${objects}>)
  endforeach()
endfunction()
