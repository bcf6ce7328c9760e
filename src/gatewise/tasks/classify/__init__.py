"""Classification of texts, sensor readings and sounds."""
