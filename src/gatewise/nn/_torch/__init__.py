"""How layers appear to torch's compiler, exporters and hooks."""
