"""The nodes that sharding and the optimizer rewrite. The engine has their stages."""
