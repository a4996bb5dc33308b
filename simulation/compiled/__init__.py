"""Small networks trained by kernels in C, where torch would spend its time between operations."""
