"""The bodies that clients send, and the words for each way that one can be wrong."""
