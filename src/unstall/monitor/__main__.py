"""`python -m unstall.monitor FOLDER PID CAP`: the monitor of a job with no launcher. It ends with its input."""

import sys

from unstall.monitor.watch import Monitor

monitor = Monitor(sys.argv[1], int(sys.argv[3]))
monitor.start(int(sys.argv[2]))
sys.stdin.buffer.read(1)
monitor.stop()
