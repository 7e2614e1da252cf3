set(WARPGATHER_GTEST_SOURCE "" CACHE PATH "GoogleTest's sources, where it is not installed")
if(WARPGATHER_GTEST_SOURCE)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  add_subdirectory(${WARPGATHER_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL SYSTEM)
  set_target_properties(gtest gtest_main PROPERTIES COMPILE_WARNING_AS_ERROR OFF)
else()
  find_package(GTest REQUIRED)
endif()
find_package(Threads REQUIRED)
include(GoogleTest)

add_executable(core_tests ms_deform_attn_test.cpp deformable_aggregation_test.cpp lsh_test.cpp
                          max_pool2d_test.cpp glue_test.cpp)
target_include_directories(core_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(core_tests PRIVATE warpgather GTest::gtest_main Threads::Threads)
if(WARPGATHER_HAS_CUDA)
  target_sources(core_tests PRIVATE cuda_errors_test.cpp)
  target_link_libraries(core_tests PRIVATE warpgather_cuda warpgather_cuda_headers)
endif()
gtest_discover_tests(core_tests DISCOVERY_MODE PRE_TEST)

# Apart, because it replaces operator new.
add_executable(c_tests c_api_test.cpp robustness_test.cpp)
target_link_libraries(c_tests PRIVATE warpgather fuzz_trials GTest::gtest_main Threads::Threads)
gtest_discover_tests(c_tests DISCOVERY_MODE PRE_TEST)

add_test(NAME the_c_library_exports_only_its_header
         COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:warpgather_c>
                 -DHEADER=${PROJECT_SOURCE_DIR}/include/warpgather/c_api.h
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/check_exports.cmake)

add_test(NAME each_list_of_architectures_is_understood
         COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/check_architectures.cmake)

if(WARPGATHER_HAS_CUDA AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  add_test(NAME pooling_makes_no_system_call
           COMMAND ${CMAKE_COMMAND} -DNVCC=${CMAKE_CUDA_COMPILER} -DROOT=${PROJECT_SOURCE_DIR}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/check_system_calls.cmake)
endif()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_test(NAME the_kernels_use_neon
           COMMAND ${CMAKE_COMMAND} -DOBJDUMP=${CMAKE_OBJDUMP}
                   "-DOBJECTS=$<TARGET_OBJECTS:warpgather_baseline>"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/check_neon.cmake)
endif()

list(REMOVE_ITEM WARPGATHER_ISAS baseline)
foreach(isa IN LISTS WARPGATHER_ISAS)
  add_test(NAME ${isa}_code_stays_in_its_namespace
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
                   "-DOBJECTS=$<TARGET_OBJECTS:warpgather_${isa}>"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/check_isa_symbols.cmake)
endforeach()
