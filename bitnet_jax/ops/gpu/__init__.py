"""The operations arranged for an accelerator: in plain XLA, and with Triton kernels for what XLA can't fuse."""
