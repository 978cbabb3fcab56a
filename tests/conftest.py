import os
import signal

# Before torch is imported. On tiny models a second thread only spins, and takes a rank's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
