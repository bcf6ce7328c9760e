"""Compiling, caching and linking code; the threads and memory that it runs on."""
