"""The machine: devices, memory, files, signals and the console. Nothing here knows about models."""
