"""`python -m unstall.monitor FOLDER PID`: the monitor of a job with no launcher. It ends with its standard input."""

import sys

from unstall.monitor.watch import Monitor

monitor = Monitor(sys.argv[1])
monitor.start(int(sys.argv[2]))
sys.stdin.buffer.read(1)
monitor.stop()
