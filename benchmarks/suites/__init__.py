"""The comparisons. A suite is a function that takes the command's options and prints its tables.

Linux counts a parent's memory in its child's peak. So torch and steadygpt are imported only inside
the functions that `processes.call` runs in a process of their own.
"""
