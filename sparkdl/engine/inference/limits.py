"""What faster predictions may cost in memory."""

#: The most that a model's converted or packed weights may take in the host's memory. They are
#: private to the process, while a large model's own are mapped from a file that workers share.
MOST_PRIVATE_BYTES = 256 << 20
