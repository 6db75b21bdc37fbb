"""The one path that every call takes: validate, decide, approve, schedule, run, bound, mark."""
