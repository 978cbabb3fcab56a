import os

# Before torch is imported. On tiny models a second thread only spins, and takes a rank's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
