"""The operations, from a method call to the lane that runs it. It may import `_streams`."""
