"""The backends, beside `attnmask.triton_kernels`. Each has `forward`, `backward`, `unavailable` and `refusal`."""
