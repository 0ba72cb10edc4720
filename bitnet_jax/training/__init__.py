"""Training. `run.py` sets a run up, `loop.py` drives it, and core/step.py is what the device executes."""
