"""The measurements behind the kernel head and the rule that finds near-duplicates."""
