"""Small drivers for other projects' kernels, built with nvcc against sources that the user supplies."""
