"""What any program needs of its machine: devices, cores, memory, the disk and the terminal."""
