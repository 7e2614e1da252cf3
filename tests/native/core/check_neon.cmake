# Each kernel's object works on vectors of floats, which Arm's disassembly writes as in `v0.4s`.
# The exception finds one sample at a time.
list(FILTER OBJECTS EXCLUDE REGEX "aggregation/cpu/samples")
foreach(object IN LISTS OBJECTS)
  execute_process(COMMAND ${OBJDUMP} --disassemble ${object} OUTPUT_VARIABLE listing
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "\tf[a-z]+\tv[0-9]+\\.4s" instructions "${listing}")
  list(LENGTH instructions count)
  message(STATUS "${count} NEON float instructions in ${object}")
  if(count EQUAL 0)
    message(SEND_ERROR "no NEON in ${object}")
  endif()
endforeach()
