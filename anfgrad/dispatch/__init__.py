"""From a call to its trace: the signatures seen, and the reasons for tracing again."""
