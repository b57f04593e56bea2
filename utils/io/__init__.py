"""Files and the network: reading, downloading, caching and writing."""
