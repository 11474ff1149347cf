target_sources(foveal PRIVATE backend.cpp)
