"""Stand-ins for the sanitizer and NVML, and real programs and clusters to use them with."""
