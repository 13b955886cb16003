"""Keeps values in the host's memory between the launches that use them.

Executables see only the device's memory, and are the same with any transfers. So what to offload is
chosen after XLA's analysis, and a wrong estimate costs no compilation.
"""
