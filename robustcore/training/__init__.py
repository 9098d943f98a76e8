"""The training loop, the Method base class, CUDA graph capture and shared losses."""
