"""The report of a sweep, and the scores from other data and other tools that it shows beside the sweep's own."""
