"""Plans: works on symbolic addresses, built once per shape and enqueued by one C++ call."""
