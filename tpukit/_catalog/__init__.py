"""What is known of Google's hardware, zones and prices: data files and look-ups."""
