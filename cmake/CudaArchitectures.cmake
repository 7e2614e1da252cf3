# Every GPU that is supported. 8.6 code also runs on 8.9, and PTX on whatever comes after the last.
# Jetson's GPUs run only their own code: Orin's is 8.7, and Thor's 11.0, or 10.1 before CUDA 13.
function(warpgather_default_architectures toolkit_version result)
  set(entries 7.5 8.0 8.6 9.0)
  if(toolkit_version VERSION_GREATER_EQUAL 12.8)
    list(APPEND entries 10.0 12.0)
  endif()
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    list(APPEND entries 8.7)
    if(toolkit_version VERSION_GREATER_EQUAL 13.0)
      list(APPEND entries 11.0)
    elseif(toolkit_version VERSION_GREATER_EQUAL 12.8)
      list(APPEND entries 10.1)
    endif()
  endif()
  list(SORT entries COMPARE NATURAL)
  set(${result} "${entries}+PTX" PARENT_SCOPE)
endfunction()

# Turns a list in the style of TORCH_CUDA_ARCH_LIST, such as "8.0 9.0+PTX", into CMake's form
# (`cmake_list`) and into words for messages (`description`). Empty means every supported GPU, and
# so does "native" on a machine that has none.
function(warpgather_cuda_architectures requested toolkit_version cmake_list description)
  if(requested STREQUAL "native" AND CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "^[0-9]")
    string(REGEX REPLACE "([0-9]+)([0-9])[-a-z]*" "\\1.\\2" requested
           "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
  elseif(requested MATCHES "^(All|Common|native|)$")
    warpgather_default_architectures(${toolkit_version} requested)
  endif()
  set(thor 11.0)
  if(toolkit_version VERSION_LESS 13.0)
    set(thor 10.1)
  endif()
  # PyTorch's names, each after those that contain it.
  foreach(pair Kepler+Tesla=3.7 Kepler=3.5 Maxwell+Tegra=5.3 Maxwell=5.0 Pascal=6.0 Volta+Tegra=7.2
               Volta=7.0 Turing=7.5+PTX Ampere+Tegra=8.7 "Ampere=8.0 8.6+PTX" Ada=8.9+PTX
               Hopper=9.0+PTX Blackwell+Tegra=${thor} "Blackwell=10.0 12.0+PTX" Rubin=10.7+PTX)
    string(REPLACE "=" ";" pair "${pair}")
    string(REPLACE ${pair} requested "${requested}")
  endforeach()
  string(REGEX MATCHALL "[^ ;,]+" entries "${requested}")
  list(REMOVE_DUPLICATES entries)

  set(architectures)
  set(kept)
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9])([af]?)(\\+PTX)?$")
      message(FATAL_ERROR
        "TORCH_CUDA_ARCH_LIST must hold entries such as 8.6 or 9.0+PTX, but holds '${entry}'")
    endif()
    set(number ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    if(number LESS 75)
      # Containers often set one list for every package, so this is not an error.
      message(WARNING "Skipping CUDA architecture ${entry}: warpgather needs 7.5 or later")
      continue()
    endif()
    list(APPEND kept ${entry})
    if(CMAKE_MATCH_4)
      list(APPEND architectures ${number}${CMAKE_MATCH_3})
    else()
      list(APPEND architectures ${number}${CMAKE_MATCH_3}-real)
    endif()
  endforeach()
  if(NOT kept)
    message(FATAL_ERROR
      "TORCH_CUDA_ARCH_LIST must hold an architecture of 7.5 or later, but is '${requested}'")
  endif()
  list(JOIN kept " " words)
  set(${cmake_list} "${architectures}" PARENT_SCOPE)
  set(${description} "${words}" PARENT_SCOPE)
endfunction()
