"""Array backends, devices, processes, threads, memory limits, parameter validation and atomic writes."""
