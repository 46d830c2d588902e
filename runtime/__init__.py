"""Arguments, launching, caching and devices."""
