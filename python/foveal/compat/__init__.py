"""The calls of other attention libraries, run by foveal."""
