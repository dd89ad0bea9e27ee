"""`unstall loader`: a loader profiled with no model."""
