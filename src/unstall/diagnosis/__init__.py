"""Why a run waited, and what a change would give."""
