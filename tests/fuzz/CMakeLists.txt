add_library(foveal_problem_trial OBJECT problem_trial.cpp)
target_include_directories(foveal_problem_trial PUBLIC .)
target_link_libraries(foveal_problem_trial PRIVATE foveal_c foveal_internal)

# Any compiler checks the entry points. Only a build for libFuzzer links them.
foreach(name IN ITEMS problem kernel_file)
  if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
    add_executable(${name}_fuzzer ${name}_fuzzer.cpp)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name}_fuzzer OBJECT ${name}_fuzzer.cpp)
  endif()
endforeach()
# With the stand-in loaded, there are GPUs to plan for.
target_link_options(problem_fuzzer PRIVATE LINKER:--no-as-needed,--disable-new-dtags)
target_link_libraries(problem_fuzzer PRIVATE foveal_problem_trial foveal_c foveal_internal
                                             $<TARGET_NAME_IF_EXISTS:stand_in_driver>)
target_link_libraries(kernel_file_fuzzer PRIVATE foveal foveal_internal)
