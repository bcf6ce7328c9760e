"""What the tasks on sensor readings and sound share."""
