"""One Program for a range of lengths: that of the longest, with masks for what a call lacks."""
