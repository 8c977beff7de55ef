"""Environment variables for every process that runs Flower or Ray."""

# Disables telemetry, update checks and run-time installation of dependencies.
NO_TELEMETRY_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, makes Ray's address 127.0.0.1
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

# With its dynamic thresholds, glibc retains about 1 GB of freed tensors in each client process.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "4000000", "MALLOC_TRIM_THRESHOLD_": "64000000"}
