"""FunctionBuilder generation that every kernel shares."""
