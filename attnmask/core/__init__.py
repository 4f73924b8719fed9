"""One checked call, the ops that carry it, and the choice of a backend for it."""
