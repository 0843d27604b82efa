"""`gpuleash gpu-check`: leak a real CUDA context on purpose, and see gpuleash find it and free it."""
