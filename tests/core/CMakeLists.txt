find_package(GTest REQUIRED)
find_package(Threads REQUIRED)
include(GoogleTest)

add_executable(core_tests ms_deform_attn_test.cpp deformable_aggregation_test.cpp lsh_test.cpp
                          max_pool2d_test.cpp)
target_link_libraries(core_tests PRIVATE warpgather GTest::gtest_main Threads::Threads)
if(WARPGATHER_HAS_CUDA)
  target_sources(core_tests PRIVATE cuda_errors_test.cpp)
  target_link_libraries(core_tests PRIVATE warpgather_cuda warpgather_cuda_headers)
endif()
gtest_discover_tests(core_tests DISCOVERY_MODE PRE_TEST)

list(REMOVE_ITEM WARPGATHER_ISAS baseline)
foreach(isa IN LISTS WARPGATHER_ISAS)
  add_test(NAME ${isa}_code_stays_in_its_namespace
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
                   "-DOBJECTS=$<TARGET_OBJECTS:warpgather_${isa}>"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/check_isa_symbols.cmake)
endforeach()
