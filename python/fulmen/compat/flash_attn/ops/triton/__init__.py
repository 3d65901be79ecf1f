"""Named as in the original. Nothing here needs Triton."""
