"""Text, HTML and progress for model values."""
