"""Events and their subscribers, spans, clocks and NVTX ranges."""
