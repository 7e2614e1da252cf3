# The linker keeps one copy of each inline function. If an object for a wide instruction set offers
# a function under a name that others use too, older processors may be handed that copy.
execute_process(COMMAND ${NM} --demangle --defined-only ${OBJECTS}
                OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${listing}")
if(NOT functions)
  message(FATAL_ERROR "found no functions in ${OBJECTS}")
endif()
list(FILTER functions EXCLUDE REGEX "warpgather::${ISA}::|cpu_kernels<|__clang_call_terminate")
if(functions)
  list(JOIN functions "\n" functions)
  message(FATAL_ERROR "compiled for ${ISA}, but outside its namespace:\n${functions}")
endif()
