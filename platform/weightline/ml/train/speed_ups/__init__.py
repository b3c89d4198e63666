"""What makes a training faster or smaller, and leaves what it learns as it is."""
