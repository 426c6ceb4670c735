"""One attempt at each request, for each kind of server. All of it runs on the storage loop."""
