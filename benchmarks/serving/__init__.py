"""The server's speed, and its behaviour under load and faults. All on loopback.

python -m benchmarks.serving speed [--llama PYTHON]   # against the library and llama-cpp-python's server
python -m benchmarks.serving load                     # waves of clients, with the faults in between
python -m benchmarks.serving faults                   # the faults alone
python -m benchmarks.serving inside                   # the playground's Inside panel, beside a stream
"""
