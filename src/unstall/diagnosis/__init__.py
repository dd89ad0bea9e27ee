"""Why a job waits, and what to change. It gives figures and messages, and no sentence."""
